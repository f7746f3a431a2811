"""Checks the device, sets true fp32 precision, and chooses the batch size."""

import platform
import re
import warnings
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from cl33.errors import AuditError, first_line
from cl33.process import well_formed_device

CPU_BATCH_TOKENS = 4096
# A large model gains nothing from a batch on a CPU, and its attention may hold all its scores.
LARGE_MODEL_PARAMETERS = 50_000_000
LARGE_MODEL_BATCH_TOKENS = 1024
# A generous bound on the activations of one position at the published size.
GPU_BYTES_A_TOKEN = 1 << 20
GPU_MAX_BATCH_TOKENS = 32768


def available_device(name: str) -> torch.device:
    """Returns the device, or says in one line why torch cannot compute on it."""
    kind, _, index = well_formed_device(name).partition(":")
    if kind == "cuda" and (problem := _gpu_problem(int(index or 0))):
        raise AuditError(f"--device {name}: {problem}")
    return torch.device(name)


def _gpu_problem(index: int) -> str | None:
    # torch explains a failed start of CUDA in a warning, which belongs in our one line.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # The count comes from the driver's management library, which works even if CUDA does not.
        if index >= (gpus := torch.cuda.device_count()):
            return f"torch finds {gpus or 'no'} CUDA GPU on this machine"
        try:
            if not torch.cuda.is_available():
                raise RuntimeError(caught[0].message if caught else "the driver may be too old")
            major, minor = torch.cuda.get_device_capability(index)
        except (RuntimeError, AssertionError) as error:
            cure = "update the driver, or install a torch for an older CUDA (docs/install.md)"
            return f"torch lists a GPU but cannot use it ({first_line(error)[:160]}); {cure}"
    if _has_kernels(major, minor):
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}"
        f" (sm_{major}{minor}); for a V100 run `make audit TORCH=cu126`, or see docs/install.md"
    )


def _has_kernels(major: int, minor: int) -> bool:
    """A binary (sm_) runs on later GPUs of its own generation, and PTX (compute_) on any later."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(
        (int(high), int(low)) <= (major, minor) and (kind == "compute" or int(high) == major)
        for kind, high, low in built
    )


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def _precision_flags() -> dict[str, Any]:
    """Returns each object that has one of torch's newer `fp32_precision` flags, parents first."""
    parts = ["cuda.matmul", "cudnn", "cudnn.conv", "cudnn.rnn"]
    parts += ["mkldnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn"]
    return {"all": torch.backends} | {part: attrgetter(part)(torch.backends) for part in parts}


def use_true_fp32() -> None:
    """Turns TF32 and bfloat16 products off. Imported code or the environment may have set them.

    torch has two sets of flags for this, and raises when one is read while the other disagrees.
    """
    torch.set_default_dtype(torch.float32)
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    for holder in _precision_flags().values():
        holder.fp32_precision = "ieee"
    # If two threads share MKL's first vector call, one may get a kernel with half the digits, and a
    # sound model looks random (pytorch/pytorch#188792). One number is computed on one thread.
    torch.ones(1, device="cpu").exp()


def precision() -> dict[str, str]:
    """Returns the state of both sets of flags, for the report."""

    def older(read: Callable[[], str]) -> str:
        try:
            return read()
        except RuntimeError:
            return "overridden by fp32_precision"

    newer = {name: holder.fp32_precision for name, holder in _precision_flags().items()}
    reduced = [f"{name}={value}" for name, value in newer.items() if value not in ("ieee", "none")]
    return {
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "float32_matmul_precision": older(torch.get_float32_matmul_precision),
        "cudnn_tf32": older(lambda: "on" if torch.backends.cudnn.allow_tf32 else "off"),
        "reduced_fp32_precision": ", ".join(reduced) or "off",
    }


def batch_rows(device: torch.device, length: int, parameters: int = 0) -> int:
    tokens = CPU_BATCH_TOKENS if parameters < LARGE_MODEL_PARAMETERS else LARGE_MODEL_BATCH_TOKENS
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        tokens = min(GPU_MAX_BATCH_TOKENS, free // GPU_BYTES_A_TOKEN)
    return max(1, tokens // length)
