"""Runs one of a release's scripts on a small sample in this process, so that it can be watched."""

import contextlib
import io
import os
import runpy
import sys
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import MagicMock, patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cl33.bundle.checkpoints import without_initialising
from cl33.bundle.slices import Slice, read_slice
from cl33.bundle.tree import File, Tree
from cl33.errors import AuditError, first_line
from cl33.foreign.witness.code import READOUT_SCRIPT, Code
from cl33.foreign.witness.tensors import Stop
from cl33.measure.devices import use_true_fp32

RELEASE_SLICES = {".npy": "eval_slice_prose_val.npy", ".npz": "eval_slice_invert_heldout.npz"}
# A prime length cannot be mistaken for one of the model's own sizes among a call's arguments.
SAMPLE_LENGTHS = (131, 61, 29, 13)
SAMPLE_ROWS = 4
MADE_UP_IDS = 32


@dataclass
class Load:
    """One call of `load_state_dict`, and what `strict=False` let it pass over."""

    module: nn.Module
    surplus: list[str]
    missing_buffers: list[str]
    missing_parameters: dict[str, nn.Parameter]


@dataclass
class Run:
    output: str = ""
    failure: str = ""  # how the script ended, if not normally
    loads: list[Load] = field(default_factory=list)


def stored_slice(tree: Tree, suffix: str) -> Slice | None:
    """Returns the release's own slice of this kind, else the first that the manifest lists."""
    names = sorted(name for name in tree.hashes if name.endswith(suffix))
    name = RELEASE_SLICES[suffix] if RELEASE_SLICES[suffix] in names else next(iter(names), "")
    try:
        return read_slice(tree.verified(name), name)
    except AuditError:  # The slice's own tests report the fault.
        return None


def samples(tree: Tree, suffix: str) -> Iterator[Slice]:
    """Yields slices to try, the cheapest first: a script may insist on the stored shape."""
    decodes, stored = suffix == ".npz", stored_slice(tree, suffix)
    ids = np.random.default_rng(0).integers(MADE_UP_IDS, size=(6, 14 - decodes), dtype=np.int32)
    made_up = Slice(f"_sample{suffix}", ids, np.full(len(ids), "sample") if decodes else None)
    if stored is None:
        yield made_up
        return
    rows = list(range(min(SAMPLE_ROWS, len(stored.ids))))
    if stored.sources is not None:
        rows = [stored.sources.tolist().index(name) for name in stored.source_names]
        made_up = replace(made_up, ids=ids[np.arange(len(rows)) % 6], sources=stored.sources[rows])
    few = Slice(
        made_up.name, stored.ids[rows], None if stored.sources is None else stored.sources[rows]
    )
    length = next((one for one in SAMPLE_LENGTHS if one < stored.ids.shape[1]), 0)
    yield replace(few, ids=few.ids[:, : length + 1 - decodes]) if length else few
    yield from (made_up, few, stored)


def script_arguments(code: Code, script: str, files: list[File], rows: str) -> list[str]:
    """`files` are the checkpoint and, for the readout script, the probe."""
    if script != READOUT_SCRIPT:
        return ["--ckpt", files[0].name, "--slice", rows]
    # The model card does not show these two flags, so each is passed only if the script has it.
    source = (code.folder / script).read_bytes()
    flags = dict(zip(("--ckpt", "--probe"), files, strict=False))
    named = [(flag, file.name) for flag, file in flags.items() if flag.encode() in source]
    return ["--heldout", rows, *(word for pair in named for word in pair)]


def follow(
    code: Code,
    script: str,
    files: list[File],
    sample: Slice,
    observer: TorchFunctionMode,
    on_load: Callable[[nn.Module], None] | None = None,
) -> Run:
    """Runs the script on the CPU, until it ends or the observer stops it."""
    if script in code.withheld:
        raise code.trust_error()
    _place(code, files, sample)
    arguments = [script, *script_arguments(code, script, files, sample.name)]

    def attempt(*managers: contextlib.AbstractContextManager[Any]) -> tuple[Run, Any]:
        run, problem = Run(), None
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
                patch.object(torch, "load", _mapped_load(torch.load)),
                patch.object(torch.cuda, "is_available", lambda: False),
                patch.object(torch.backends.mps, "is_available", lambda: False),
                patch.object(nn.Module, "load_state_dict", _noting(run.loads, on_load)),
                # A model built in inference mode could not be edited afterwards.
                patch.object(torch.inference_mode, "__enter__", lambda *_: None),
                patch.object(torch.inference_mode, "__exit__", lambda *_: None),
                torch.random.fork_rng(devices=[]),
                *managers,
            ):
                stack.enter_context(manager)  # type: ignore[arg-type]
            # Our two runs of a script get different seeds, so that any randomness is detected.
            torch.default_generator.manual_seed(1 if on_load else 0)
            try:
                with without_initialising(), observer:
                    runpy.run_path(str(code.folder / script), run_name="__main__")
            except Stop:
                pass
            except (Exception, SystemExit) as error:
                if not isinstance(error, SystemExit) or error.code:
                    problem, run.failure = error, f"{type(error).__name__}: {first_line(error)}"
        output.seek(0)
        run.output = output.read()
        return run, problem

    run, problem = attempt()
    if isinstance(problem, OSError) and b"Tokenizer" in (code.folder / script).read_bytes():
        # Offline, a script may fail to download a tokenizer that it does not need for stored ids.
        loaders = ("AutoTokenizer", "PreTrainedTokenizerBase")
        run, _ = attempt(
            *(patch(f"transformers.{one}.from_pretrained", MagicMock()) for one in loaders)
        )
    return run


def _place(code: Code, files: list[File], sample: Slice) -> None:
    tree = files[0].tree
    code.link([*files, *([File(tree, sample.name)] if sample.name in tree.hashes else [])])
    if sample.name in tree.hashes:
        return
    if sample.sources is None:
        np.save(code.folder / sample.name, sample.ids)
        return
    names = sample.source_names
    src_id = np.array([names.index(name) for name in sample.sources], np.int16)
    np.savez(code.folder / sample.name, ids=sample.ids, src_id=src_id, sources=np.array(names))


def _mapped_load(load: Callable[..., Any]) -> Callable[..., Any]:
    def safely(path: Any, *_: Any, **__: Any) -> Any:
        mapped = not hasattr(path, "read") and zipfile.is_zipfile(path)
        return load(path, "cpu", weights_only=True, mmap=mapped)

    return safely


class _Adopting(TorchFunctionMode):
    """Makes loading alias the memory-mapped tensors, since a copy would double the memory.

    It is a function mode because the script calls `load_state_dict` itself, without `assign`.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and isinstance(args[0], nn.Parameter):
            target, source = args[:2]
            if (target.shape, target.dtype) == (source.shape, source.dtype):
                target.data = source.detach()
                return target
        return func(*args, **(kwargs or {}))


def _noting(loads: list[Load], on_load: Callable[[nn.Module], None] | None) -> Callable[..., Any]:
    load_state_dict = nn.Module.load_state_dict

    def noting(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _Adopting():
            result = load_state_dict(module, *args, **kwargs)
        parameters = dict(module.named_parameters(remove_duplicate=False))
        # A tied parameter is loaded if any of its names is.
        loaded = {id(one) for key, one in parameters.items() if key not in result.missing_keys}
        missing = {key: one for key, one in parameters.items() if id(one) not in loaded}
        random = torch.Generator().manual_seed(0)
        for parameter in missing.values():  # its initialisation was skipped
            parameter.data = 0.1 * torch.randn(parameter.shape, generator=random).to(parameter)
        buffers = [key for key in result.missing_keys if key not in parameters]
        module = getattr(module, "_orig_mod", module)
        loads.append(Load(module, list(result.unexpected_keys), buffers, missing))
        use_true_fp32()
        if on_load:
            on_load(module)
        return result

    return noting
