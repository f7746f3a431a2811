"""The plugin's command line. pytest has these options only where the plugin is turned on."""

import os
import re
import shlex
from pathlib import Path

import pytest

from cl33.bundle.release import PUBLISHED, REFERENCE
from cl33.bundle.settings import Settings
from cl33.errors import AuditError
from cl33.runtime.bundle import Bundle

OUTPUTS = ("claims_json", "claims_md", "claims_html")


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("cl33", "auditing claims").addoption
    add("--bundle", metavar="NAME|DIR", help="reference (the default), published, or a folder")
    add("--ledger", metavar="NAME|FILE", help="published, or a ledger file")
    add("--device", action="append", help="cpu, cuda or cuda:N; may be repeated (default: both)")
    add("--wikitext", type=Path, metavar="FILE", help="wiki.test.raw, in place of the download")
    add("--trust-code", action="store_true", help="run bundle code that does not match our pins")
    add("--adapter", type=Path, metavar="FILE", help="bind the model with this adapter")
    add("--witness", action="store_true", help="also run the release's own two scripts")
    add("--slow-controls", action="store_true", help="also run controls that download or train")
    add("--bits-per-byte", action="store_true", help="also compare bits per byte with a peer")
    add("--peer", metavar="NAME[@REVISION]", help="the same, with this peer from the Hub")
    add("--batch-rows", type=int, metavar="N", help="rows in a batch (default: by device)")
    add("--resume", type=Path, metavar="DIR", help="keep per-row sums there, and reuse them")
    add("--exhaustive", action="store_true", help="test causality at every split")
    add("--quick", action="store_true", help="preview the core figures on a sample; judge nothing")
    add("--baseline", type=Path, metavar="FILE", help="fail on a regression against this report")
    add("--claims-json", type=Path, metavar="FILE", help="write the receipt")
    add("--claims-md", type=Path, metavar="FILE", help="write the table as Markdown")
    add("--claims-html", type=Path, metavar="FILE", help="write a self-contained page")
    parser.addini("cl33_bundle", "the bundle to audit by default, relative to the root folder")


def path_option(config: pytest.Config, name: str) -> Path | None:
    path: Path | None = config.getoption(name)
    return path and config.invocation_params.dir / path.expanduser()


def open_bundle(config: pytest.Config) -> Bundle:
    option = config.option
    if option.batch_rows is not None and option.batch_rows < 1:
        raise AuditError(f"--batch-rows {option.batch_rows}: must be at least 1")
    for name in ("adapter", "wikitext"):
        if (path := path_option(config, name)) and not path.is_file():
            raise AuditError(f"{path}: no such file (--{name})")
    if option.bundle == "":
        raise AuditError("--bundle: empty; give reference, published or a folder")
    settings = Settings(
        trust_code=option.trust_code,
        adapter=path_option(config, "adapter"),
        wikitext=path_option(config, "wikitext"),
        batch_rows=option.batch_rows,
        resume=path_option(config, "resume"),
        exhaustive=option.exhaustive,
        quick=option.quick,
    )
    default = config.getini("cl33_bundle") or REFERENCE
    if default not in (REFERENCE, PUBLISHED):
        default = config.rootpath / default
    return Bundle.open(option.bundle or default, option.ledger, settings)


def devices(config: pytest.Config) -> list[str]:
    """A device that was asked for must exist. Only the default's CUDA rows are ever skipped."""
    named: list[str] = list(dict.fromkeys(config.option.device or []))
    if set(named) - {"cpu"}:
        from cl33.measure.devices import available_device

        for name in named:
            available_device(name)
    return named or ["cpu", "cuda"]


def check_outputs(config: pytest.Config, bundle: Bundle) -> None:
    """Refuses a bad output path before the run, and not after its hour of work."""
    paths = list(filter(None, (path_option(config, name) for name in OUTPUTS)))
    inputs = {bundle.ledger_path.resolve()}
    if folder := bundle.tree.folder:
        inputs |= {(folder / name).resolve() for name in (*bundle.tree.hashes, "SHA256SUMS")}
    for path in paths:
        parent = next(folder for folder in path.parents if folder.exists())
        if path.is_dir() or not parent.is_dir() or not os.access(parent, os.W_OK):
            raise AuditError(f"{path}: cannot write a file there")
        if path.resolve() in inputs or paths.count(path) > 1:
            raise AuditError(f"{path}: would overwrite another file of this run")


def repeat_command(config: pytest.Config, bundle: Bundle) -> str:
    """Returns a command with every option that decides the results, and none that writes them."""
    option = config.option
    words = [
        "cl33",
        "audit",
        "--bundle",
        str(option.bundle or config.getini("cl33_bundle") or bundle.name),
    ]
    for name in ("ledger", "adapter", "wikitext", "peer", "batch_rows"):
        if value := getattr(option, name):
            words += [f"--{name.replace('_', '-')}", str(value)]
    words += [word for device in option.device or () for word in ("--device", device)]
    flags = ["trust_code", "witness", "slow_controls", "bits_per_byte", "exhaustive"]
    flags += ["strict", "quick"]
    words += [f"--{name.replace('_', '-')}" for name in flags if getattr(option, name)]
    words += ["-k", option.keyword] if option.keyword else []
    words += ["-m", option.markexpr] if option.markexpr else []
    return shlex.join(_without_folders(word, config) for word in words)


def _without_folders(word: str, config: pytest.Config) -> str:
    """An absolute path can hold a user's name, so only its last part is kept."""
    path = Path(word)
    if not path.is_absolute() and not re.match(r"~|\.\.", word):
        return word
    here = config.invocation_params.dir
    inside = path.is_relative_to(here) and not Path.home().is_relative_to(here)
    return (path.relative_to(here) if inside else Path("…", path.name)).as_posix()
