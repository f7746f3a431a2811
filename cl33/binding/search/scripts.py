"""Watches the release's own scripts start up, to learn how their author builds and feeds things.

Each is stopped as soon as it has shown what we need, so no figure of theirs is ever seen here.
"""

import contextlib
import gc
import io
import runpy
import sys
import zipfile
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cl33.binding.search.sites import Stop, name_of, tensors_in
from cl33.binding.search.trace import PRODUCTS
from cl33.bundle.checkpoints import without_initialising
from cl33.bundle.slices import read_slice
from cl33.bundle.tree import File
from cl33.errors import AuditError, first_line
from cl33.witness.code import BOTTLENECK_SCRIPT, READOUT_SCRIPT, Code

HELDOUT = "eval_slice_invert_heldout.npz"
Watcher = Callable[[str, list[Tensor]], None]


def _watch(code: Code, script: str, arguments: list[str], see: Watcher) -> None:
    """Returns only if `see` stopped the script."""
    if script not in code.sources:
        raise AuditError(f"there is no {script} to run")
    load, load_state_dict = torch.load, nn.Module.load_state_dict

    def safe_load(path: Any, *_: Any, **options: Any) -> Any:
        mapped = not hasattr(path, "read") and zipfile.is_zipfile(path)
        return load(path, options.get("map_location", "cpu"), weights_only=True, mmap=mapped)

    def adopting(module: nn.Module, state_dict: Any, strict: bool = True, **_: Any) -> Any:
        """Takes the file's mapped tensors, where a copy would be a second model in memory."""
        own = module.state_dict()
        state = {key: value.to(own.get(key, value)) for key, value in state_dict.items()}
        return load_state_dict(module, state, strict, assign=True)

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            see(name_of(func), list(tensors_in((args, kwargs))))
            return func(*args, **(kwargs or {}))

    cause = "it ended first"
    with code.active(), contextlib.ExitStack() as stack:
        for manager in (
            contextlib.chdir(code.folder),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            patch.object(sys, "argv", [script, *arguments]),
            patch.object(torch, "load", safe_load),
            patch.object(nn.Module, "load_state_dict", adopting),
            torch.random.fork_rng(devices=[]),
        ):
            stack.enter_context(manager)
        try:
            with without_initialising(), Watching():
                runpy.run_path(str(code.folder / script), run_name="__main__")
        except Stop:
            return
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
    raise AuditError(f"{script} could not be followed ({cause})")


def _link(code: Code, files: list[File]) -> None:
    try:
        code.link(files)
    except OSError as error:
        raise AuditError(
            f"cannot link the weights beside the scripts: {first_line(error)}"
        ) from error


def model_as_built(code: Code, file: File) -> tuple[nn.Module, dict[str, Tensor]]:
    """The bottleneck script's module as it first reads a token, and the state loaded into it."""
    loaded: list[tuple[nn.Module, dict[str, Tensor]]] = []
    load_state_dict = nn.Module.load_state_dict

    def noting(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        loaded.append((getattr(module, "_orig_mod", module), dict(state_dict)))
        return load_state_dict(module, state_dict, *args, **kwargs)

    def see(_: str, tensors: list[Tensor]) -> None:
        reads_ids = any(tensor.dtype in (torch.int64, torch.int32) for tensor in tensors)
        if loaded and reads_ids and any(isinstance(tensor, nn.Parameter) for tensor in tensors):
            raise Stop

    _link(code, [file])
    np.save(code.folder / "_sample.npy", np.ones((2, 9), np.int32))
    arguments = ["--ckpt", file.name, "--slice", "_sample.npy"]
    with patch.object(nn.Module, "load_state_dict", noting):
        _watch(code, BOTTLENECK_SCRIPT, arguments, see)
    return loaded[-1]


def readout_flags(code: Code, checkpoint: File, probe: File) -> list[str]:
    """The card never shows these two flags, so each is passed only if the script mentions it."""
    source = (code.folder / READOUT_SCRIPT).read_bytes() if READOUT_SCRIPT in code.sources else b""
    flags = {"--ckpt": checkpoint.name, "--probe": probe.name}
    return [
        word for flag, name in flags.items() if flag.encode() in source for word in (flag, name)
    ]


def probe_inputs(
    code: Code, files: tuple[File, File], weights: tuple[Tensor, Tensor], ids: Tensor
) -> tuple[Tensor, Tensor]:
    """What the readout script feeds the probe's two layers on one row: (positions, width)."""
    seen: list[Tensor] = []

    def see(name: str, tensors: list[Tensor]) -> None:
        if name not in PRODUCTS or len(seen) == 2:
            return
        if held := [one for one in tensors if _holds(one, weights[len(seen)])]:
            others = [one for one in tensors if one is not held[0] and one.ndim >= 2]
            seen.extend(one.flatten(0, -2)[: ids.shape[1]].cpu().clone() for one in others[:1])
            if len(seen) == 2:
                raise Stop

    _link(code, list(files))
    # It may look each source up in the probe's card, so the names are the real ones.
    sources = ["sample"]
    if HELDOUT in code.tree.hashes:
        sources = read_slice(code.tree.verified(HELDOUT), HELDOUT).source_names
    np.savez(
        code.folder / "_sample.npz",
        ids=ids.cpu().numpy().astype(np.uint16).repeat(len(sources), 0),
        src_id=np.arange(len(sources), dtype=np.int16),
        sources=np.array(sources),
    )
    _watch(code, READOUT_SCRIPT, ["--heldout", "_sample.npz", *readout_flags(code, *files)], see)
    gc.collect()  # the script's own copy of the model
    return seen[0], seen[1]


def _holds(tensor: Tensor, weight: Tensor) -> bool:
    """Whether a tensor is this weight, in any precision and either way round."""
    return any(
        form.shape == weight.shape
        and torch.allclose(form[:4].cpu().float(), weight[:4], 1e-2, 1e-4)
        for form in ((tensor, tensor.T) if tensor.ndim == 2 else ())
    )
