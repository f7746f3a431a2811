"""Which device measures, at what precision, and how many rows at once."""

import platform
import re

import torch

from cl33.errors import AuditError

CPU_BATCH_TOKENS = 4096
# A large model gains nothing from a batch on a CPU, and its attention may hold all its scores.
LARGE_MODEL_PARAMETERS = 50_000_000
LARGE_MODEL_BATCH_TOKENS = 1024
# A generous bound on the activations of one position at the published size.
GPU_BYTES_A_TOKEN = 1 << 20
GPU_MAX_BATCH_TOKENS = 32768


def available_device(name: str) -> torch.device:
    if not re.fullmatch(r"cpu|cuda(:\d{1,3})?", name):
        raise AuditError(f"--device {name}: give cpu, cuda or cuda:N")
    gpus = torch.cuda.device_count()
    if name != "cpu" and int(name.partition(":")[2] or 0) >= gpus:
        raise AuditError(f"--device {name}: torch finds {gpus or 'no'} CUDA GPU on this machine")
    return torch.device(name)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def use_true_fp32() -> None:
    """Call it after importing model code too: that, or the environment, may have turned TF32 on."""
    torch.set_default_dtype(torch.float32)
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False


def precision() -> dict[str, str]:
    return {
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "float32_matmul_precision": torch.get_float32_matmul_precision(),
        "cudnn_tf32": "on" if torch.backends.cudnn.allow_tf32 else "off",
    }


def batch_rows(device: torch.device, length: int, parameters: int = 0) -> int:
    tokens = CPU_BATCH_TOKENS if parameters < LARGE_MODEL_PARAMETERS else LARGE_MODEL_BATCH_TOKENS
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        tokens = min(GPU_MAX_BATCH_TOKENS, free // GPU_BYTES_A_TOKEN)
    return max(1, tokens // length)
