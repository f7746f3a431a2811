"""The plugin's command line. pytest has these options only where the plugin is turned on."""

from pathlib import Path

import pytest

from cl33.bundle.inputs import guarded_run
from cl33.bundle.outputs import check_outputs
from cl33.bundle.release import PUBLISHED, REFERENCE
from cl33.bundle.settings import Settings
from cl33.errors import AuditError
from cl33.process import well_formed_device
from cl33.report.gate import read_baseline
from cl33.report.schema import Report
from cl33.runtime.bundle import Bundle

OUTPUTS = ("claims_json", "claims_md", "claims_html")
# With any of these, pytest runs no test and exits 0.
_LISTING_OPTIONS = ("collectonly", "showfixtures", "show_fixtures_per_test", "markers", "cacheshow")


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("cl33", "auditing claims").addoption
    add("--bundle", metavar="NAME|DIR", help="reference (the default), published, or a folder")
    add("--ledger", metavar="NAME|FILE", help="published, or a ledger file")
    add("--device", action="append", help="cpu, cuda or cuda:N; may be repeated (default: both)")
    add("--wikitext", type=Path, metavar="FILE", help="wiki.test.raw, in place of the download")
    add("--trust-code", action="store_true", help="run bundle code that does not match our pins")
    add("--adapter", type=Path, metavar="FILE", help="bind the model with this adapter")
    add("--studies", action="store_true", help="also run our controls and experiments")
    add("--witness", action="store_true", help="also run the release's own two scripts")
    add("--slow-controls", action="store_true", help="the same, with those that download or train")
    add("--bits-per-byte", action="store_true", help="also compare bits per byte with a peer")
    add("--peer", metavar="NAME[@REVISION]", help="the same, with this peer from the Hub")
    add("--batch-rows", type=int, metavar="N", help="rows in a batch (default: by device)")
    add("--resume", type=Path, metavar="DIR", help="keep per-row sums there, and reuse them")
    add("--exhaustive", action="store_true", help="test causality at every split")
    add("--quick", action="store_true", help="preview the core figures on a sample; judge nothing")
    add("--baseline", type=Path, metavar="FILE", help="fail on a regression against this report")
    add("--claims-json", type=Path, metavar="FILE", help="write the whole report as JSON")
    add("--claims-md", type=Path, metavar="FILE", help="write the table as Markdown")
    add("--claims-html", type=Path, metavar="FILE", help="write a self-contained page")
    parser.addini("cl33_bundle", "the bundle to audit by default, relative to the root folder")


def path_option(config: pytest.Config, name: str) -> Path | None:
    path = config.getoption(name, None)
    return config.invocation_params.dir / Path(path).expanduser() if path else None


def bundle_option(config: pytest.Config) -> str | Path:
    default = config.getini("cl33_bundle") or REFERENCE
    is_name = default in (REFERENCE, PUBLISHED)
    return config.option.bundle or (default if is_name else config.rootpath / default)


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
    return Bundle.open(bundle_option(config), option.ledger, settings)


def devices(config: pytest.Config) -> list[str]:
    """A device that was asked for must exist. Only the default's CUDA rows are ever skipped."""
    named: list[str] = list(dict.fromkeys(config.option.device or []))
    if set(map(well_formed_device, named)) - {"cpu"}:
        from cl33.measure.devices import available_device

        for name in named:
            available_device(name)
    return named or ["cpu", "cuda"]


def baseline(config: pytest.Config, bundle: Bundle) -> Report | None:
    if not (path := path_option(config, "baseline")):
        return None
    if config.option.quick:
        raise AuditError(f"{path}: --quick is a preview, and cannot be gated; leave one out")
    if any(getattr(config.option, name, None) for name in _LISTING_OPTIONS):
        raise AuditError(f"{path}: --baseline needs a run, and this command only lists things")
    with guarded_run():  # The JSON report may replace it.
        return read_baseline(path, bundle.ledger.name)


def refuse_bad_outputs(config: pytest.Config, bundle: Bundle) -> None:
    """Refuses a bad output path before the run, and not after its hour of work."""
    ours = [path_option(config, name) for name in OUTPUTS]
    pytests = [path_option(config, name) for name in ("xmlpath", "log_file")]
    tests = [config.invocation_params.dir / word.partition("::")[0] for word in config.args]
    # Workers read these in other processes, and pytest writes its own files. So they are listed.
    inputs = [path_option(config, name) for name in ("adapter", "wikitext", "peer")]
    # A folder of tests may be the project's root, so only its Python files count as inputs.
    inputs += [file for path in tests for file in (path.rglob("*.py") if path.is_dir() else [path])]
    inputs += map(bundle.tree.folder.joinpath, bundle.tree.hashes) if bundle.tree.folder else ()
    check_outputs([*ours, *pytests], inputs)
    # The JSON may take the baseline's place, which the gate decides at the end.
    check_outputs([*ours[1:], *pytests], [path_option(config, "baseline")])
