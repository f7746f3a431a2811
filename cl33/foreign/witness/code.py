"""A bundle's Python files, imported from verified copies in a private folder.

As a result, only files that the manifest covers can be imported, nothing is written into the
bundle, and the links of a Hub snapshot never matter.
"""

import ast
import contextlib
import copy
import importlib
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from cl33.bundle.ledger import published_release
from cl33.bundle.manifest import MANIFEST, format_manifest
from cl33.bundle.tree import File, Tree
from cl33.errors import AuditError, first_line
from cl33.measure.devices import use_true_fp32

BOTTLENECK_SCRIPT = "repro_bottleneck.py"
READOUT_SCRIPT = "repro_reverse_readout.py"
SCRIPTS = (BOTTLENECK_SCRIPT, READOUT_SCRIPT)
# Model code may read its settings from a file beside it.
CODE_SUFFIXES = (".py", ".json", ".yaml", ".yml")
PACKAGE = "cl33_bundle"


def code_files(tree: Tree) -> list[str]:
    return [name for name in tree.hashes if name.endswith(CODE_SUFFIXES)]


class Code:
    def __init__(self, tree: Tree, trusted: bool, device: torch.device) -> None:
        self.tree, self.device = tree, device
        self.folder = Path(tempfile.mkdtemp(prefix="cl33-")).resolve()
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self.modules: dict[str, ModuleType] = {}
        self.sources: list[str] = []
        self.withheld: list[str] = []
        self._depth = 0
        self._folder_owner: Code | None = None  # the folder is removed when its owner is freed
        pins = {
            pin.sha256 for name, pin in published_release().files.items() if name.endswith(".py")
        }
        for name in code_files(tree):
            path = tree.verified(name)
            if name.endswith(".py") and not trusted and tree.hashes[name] not in pins:
                self.withheld.append(name)
                continue
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, self.folder / name)
            if name.endswith(".py"):
                self.sources.append(name)
        # A script may check its files against the manifest.
        (self.folder / MANIFEST).write_text(format_manifest(tree.hashes), "utf-8")
        self._compiles = any(b"compile" in (self.folder / one).read_bytes() for one in self.sources)

    def trust_error(self) -> AuditError:
        names = ", ".join(self.withheld)
        return AuditError(
            f"{names}: not the pinned code; read it, then pass --trust-code to run it"
        )

    def reimported(self) -> "Code":
        """Returns the same files with no module imported yet, as a script may patch its modules."""
        other = copy.copy(self)
        other.modules, other._folder_owner = {}, self
        return other

    def link(self, files: Iterable[File]) -> None:
        """Puts data files beside the scripts, which look for them there."""
        for file in files:
            source, target = file.verified().resolve(), self.folder / file.name
            if target.exists():
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            # Windows allows no symbolic link by default, and a hard link cannot cross drives.
            for place in (os.symlink, os.link, shutil.copyfile):
                try:
                    place(source, target)
                    break
                except OSError as error:
                    cause = first_line(error)
            else:
                target.unlink(missing_ok=True)
                raise AuditError(f"{file.name}: cannot be put in a temporary folder: {cause}")

    @cached_property
    def syntax(self) -> dict[str, ast.Module]:
        try:
            return {
                name: ast.parse((self.folder / name).read_bytes(), name) for name in self.sources
            }
        except SyntaxError as error:
            raise AuditError(f"{error.filename}: line {error.lineno}: {error.msg}") from error

    @cached_property
    def _is_package(self) -> bool:
        """Whether the top files import each other relatively, as `save_pretrained` leaves them."""
        nodes = (one for name in self.syntax if "/" not in name for one in self.syntax[name].body)
        return any(isinstance(node, ast.ImportFrom) and node.level for node in nodes)

    def load(self, name: str) -> ModuleType:
        """Imports a file by its path in the bundle."""
        with self.active():
            try:
                if "/" in name or not self._is_package:
                    return importlib.import_module(_module_name(name))
                package = sys.modules.setdefault(PACKAGE, ModuleType(PACKAGE))
                package.__path__ = [str(self.folder)]
                return importlib.import_module(f"{PACKAGE}.{_module_name(name)}")
            except (Exception, SystemExit) as error:
                cause = f"{type(error).__name__}: {first_line(error)}"
                raise AuditError(f"{name}: cannot be imported: {cause}") from error

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes this bundle's modules importable, and hides any others of the same names."""
        if self._depth:
            yield
            return
        tops = {_module_name(name).partition(".")[0] for name in self.sources} | {PACKAGE}

        def take_out() -> dict[str, ModuleType]:
            names = list(tops & sys.modules.keys())
            # Every pass comes here, so the thousands of modules are searched only for a package's.
            if any(hasattr(sys.modules[name], "__path__") for name in names):
                names = [name for name in sys.modules if name.partition(".")[0] in tops]
            return {name: sys.modules.pop(name) for name in names}

        others, path, threads = take_out(), sys.path, torch.get_num_threads()
        sys.modules.update(self.modules)
        bundle = self.tree.folder.resolve() if self.tree.folder else None
        sys.path = [str(self.folder), *(entry for entry in path if Path(entry).resolve() != bundle)]
        self._depth += 1
        try:
            # Its prints must not land in the JSON on standard output.
            with (
                contextlib.redirect_stdout(sys.stderr),
                torch.no_grad(),
                _uncompiled(self._compiles),
                _seeing_only(self.device),
            ):
                yield
        finally:
            self._depth -= 1
            self.modules, sys.path = take_out(), path
            sys.modules.update(others)
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)
            use_true_fp32()


def _module_name(name: str) -> str:
    return name.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


@contextlib.contextmanager
def _seeing_only(device: torch.device) -> Iterator[None]:
    """Lets foreign code choose its device as it always does, and find only this one, in fp32."""
    start = torch.autocast.__init__

    def off_on_cuda(autocast: Any, *args: Any, **kwargs: Any) -> None:
        start(autocast, *args, **kwargs)
        autocast._enabled &= autocast.device != "cuda"

    with (
        torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext(),
        patch.object(torch.cuda, "is_available", lambda: device.type == "cuda"),
        patch.object(torch.backends.mps, "is_available", lambda: False),
        patch.object(torch.autocast, "__init__", off_on_cuda),
    ):
        yield


@contextlib.contextmanager
def _uncompiled(compiles: bool) -> Iterator[None]:
    """Runs scripted and compiled functions as plain Python, where their operations can be seen."""
    scripting = torch.jit._state._enabled.enabled
    torch.jit._state.disable()
    try:
        # Setting the stance imports the compiler, which takes seconds.
        with torch.compiler.set_stance("force_eager") if compiles else contextlib.nullcontext():
            yield
    finally:
        torch.jit._state._enabled.enabled = scripting
