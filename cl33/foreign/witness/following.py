"""Runs one of a release's scripts in this process, so that it can be watched."""

import contextlib
import io
import itertools
import os
import runpy
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cl33.bundle.slices import Slice, read_slice
from cl33.bundle.tree import File
from cl33.errors import AuditError, first_line
from cl33.foreign.witness.code import READOUT_SCRIPT, Code
from cl33.foreign.witness.tensors import Stop, name_of
from cl33.measure.backend import fastest_products
from cl33.measure.devices import use_true_fp32
from cl33.process import give_back_freed_memory

# A parameter of this many floats is not initialised, since it is about to be loaded.
LARGE_PARAMETER = 250_000
# Each run gets another seed, so that any randomness is detected.
_SEEDS = itertools.count()


@dataclass
class Ending:
    output: str = ""
    cause: str = ""  # How the script ended, if not normally.
    is_verdict: bool = False  # It exited or asserted, as it may on a figure that it finds wrong.
    is_of_this_machine: bool = False  # It lacked a package, a file or memory.
    surplus: list[str] = field(default_factory=list)  # These two are what `strict=False` skipped.
    missing: list[str] = field(default_factory=list)


def follow(
    code: Code,
    script: str,
    files: list[File],
    rows: Slice | None,
    observer: TorchFunctionMode,
    on_load: Callable[[nn.Module | None], None] = lambda _: None,
) -> Ending:
    """Runs the script until it ends or the observer stops it. With no `rows`, it names no slice."""
    if script in code.withheld:
        raise code.trust_error()
    give_back_freed_memory()  # The script loads a model of its own, so memory peaks here.
    source, evaluate = (code.folder / script).read_bytes(), nn.Module.eval
    arguments = [script, *script_arguments(code, script, files, rows)]

    def noting_eval(module: nn.Module) -> nn.Module:
        on_load(module)  # `from_pretrained` ends with this, and calls no `load_state_dict`.
        return evaluate(module)

    def attempt(*managers: contextlib.AbstractContextManager[Any]) -> Ending:
        ending = Ending()
        output, errors = (io.TextIOWrapper(io.BytesIO(), "utf-8", "replace") for _ in range(2))
        with code.active(), contextlib.ExitStack() as stack:
            for manager in (
                contextlib.chdir(code.folder),
                contextlib.redirect_stdout(output),
                contextlib.redirect_stderr(errors),
                patch.object(sys, "argv", arguments),
                patch.dict(os.environ),
                # These are settings for a whole process, and the first may be made only once.
                patch.object(torch, "set_num_interop_threads", lambda *_: None),
                patch.object(torch, "use_deterministic_algorithms", lambda *_, **__: None),
                patch.object(torch, "load", _mapped_load(torch.load, on_load)),
                patch.object(nn.Module, "load_state_dict", _noting(ending, on_load)),
                patch.object(nn.Module, "eval", noting_eval),
                # A model built in inference mode could not be edited afterwards.
                patch.object(torch.inference_mode, "__enter__", lambda *_: None),
                patch.object(torch.inference_mode, "__exit__", lambda *_: None),
                torch.set_grad_enabled(b".backward(" in source),
                torch.random.fork_rng(devices=[]),
                *managers,
            ):
                stack.enter_context(manager)  # type: ignore[arg-type]
            torch.default_generator.manual_seed(next(_SEEDS))
            try:
                with fastest_products(), _Loading(), observer:
                    runpy.run_path(str(code.folder / script), run_name="__main__")
            except Stop:
                pass
            except (Exception, SystemExit) as error:
                if not isinstance(error, SystemExit) or error.code:
                    ending.cause = f"{type(error).__name__}: {first_line(error)}"
                ending.is_verdict = isinstance(error, SystemExit | AssertionError)
                lacking = ImportError | OSError | MemoryError | torch.OutOfMemoryError
                ending.is_of_this_machine = isinstance(error, lacking)
        for stream in (output, errors):
            stream.seek(0)
        ending.output = output.read() or errors.read()  # `logging` writes to standard error.
        return ending

    ending = attempt()
    if rows and ending.is_of_this_machine and b"Tokenizer" in source:
        # Offline, a script may fail to download a tokenizer that it does not need for stored ids.
        loaders = ("AutoTokenizer", "PreTrainedTokenizerBase")
        return attempt(*(patch(f"transformers.{x}.from_pretrained", MagicMock()) for x in loaders))
    if code.withheld and ending.is_of_this_machine:
        raise code.trust_error()
    return ending


def script_arguments(code: Code, script: str, files: list[File], rows: Slice | None) -> list[str]:
    """Puts the script's inputs beside it, and returns the flags that name them."""
    tree, decodes = files[0].tree, script == READOUT_SCRIPT
    code.link(files)
    for name in (name for name in tree.hashes if name.endswith((".npy", ".npz", ".md", ".txt"))):
        with contextlib.suppress(AuditError):  # A script may look at these. Each has its own test.
            code.link([File(tree, name)])
    # The model card does not show these flags, so each is passed only if the script has it.
    flags = dict(zip(("--ckpt", "--probe"), (file.name for file in files), strict=False))
    flags |= {"--device": code.device.type} if code.device.type in ("cpu", "cuda") else {}
    quoted = (code.folder / script).read_bytes().replace(b"'", b'"')
    flags = {flag: value for flag, value in flags.items() if f'"{flag}"'.encode() in quoted}
    flags |= {} if decodes else {"--ckpt": files[0].name}
    flags |= {"--heldout" if decodes else "--slice": _slice_file(code, rows)} if rows else {}
    return [word for pair in flags.items() for word in pair]


def _slice_file(code: Code, rows: Slice) -> str:
    """Returns the name of the release's own file if it has just these rows, or writes one."""
    stored = code.folder / rows.name
    if stored.is_file() and np.array_equal(read_slice(stored, rows.name).ids, rows.ids):
        return rows.name
    if rows.sources is None:
        np.save(code.folder / "_rows.npy", rows.ids)
        return "_rows.npy"
    src_id = np.array([rows.source_names.index(name) for name in rows.sources], np.int16)
    np.savez(code.folder / "_rows.npz", ids=rows.ids, src_id=src_id, sources=rows.source_names)
    return "_rows.npz"


def _mapped_load(load: Callable[..., Any], on_load: Callable[[None], None]) -> Callable[..., Any]:
    def safely(f: Any, map_location: Any = None, *_: Any, **__: Any) -> Any:
        mapped = not hasattr(f, "read") and zipfile.is_zipfile(f)
        contents = load(f, map_location or "cpu", weights_only=True, mmap=mapped)
        on_load(None)  # A model may be no module, but functions of these tensors.
        return contents

    return safely


class _Loading(TorchFunctionMode):
    """Spares a large parameter its initialisation, and lets it alias the tensor that is loaded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(target, nn.Parameter) and target.numel() >= LARGE_PARAMETER:
            if name_of(func).endswith(("normal_", "uniform_")):
                return target
            if func is Tensor.copy_ and _kind(target) == _kind(args[1]):
                target.data = args[1].detach()
                return target
        return func(*args, **(kwargs or {}))


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _noting(ending: Ending, on_load: Callable[[nn.Module], None]) -> Callable[..., Any]:
    load_state_dict = nn.Module.load_state_dict

    def noting(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = load_state_dict(module, *args, **kwargs)
        parameters = dict(module.named_parameters(remove_duplicate=False))
        # A tied parameter is loaded if any of its names is.
        loaded = {id(one) for key, one in parameters.items() if key not in result.missing_keys}
        missing = [key for key in result.missing_keys if id(parameters.get(key)) not in loaded]
        for key in (key for key in missing if key in parameters):
            # No figure may rest on a weight that the checkpoint does not hold.
            parameters[key].data = torch.full_like(parameters[key].data, torch.nan)
        ending.surplus += result.unexpected_keys
        ending.missing += sorted(missing, key=lambda key: key not in parameters)
        use_true_fp32()
        on_load(module)
        return result

    return noting
