"""`cl33 doctor`: binds a bundle on a small sample, and writes down what it saw."""

import json
import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cl33.bundle.files import write_text
from cl33.bundle.release import REFERENCE, differences_from_pins
from cl33.cli.common import Adapter, Device, TrustCode, say, settings
from cl33.cuts import INNER_CUTS
from cl33.errors import AuditError
from cl33.runtime.bundle import Bundle

if TYPE_CHECKING:
    from cl33.bundle.checkpoints import Checkpoint
    from cl33.runtime.checkup import Check
    from cl33.runtime.subject import Subject

# Another user's home folder, such as the author's in a checkpoint's config.
_HOME = re.compile(r"(?:[A-Za-z]:)?[/\\](?:home|Users)[/\\][^/\\\s\"']+")


def doctor(
    bundle: Annotated[str, typer.Option(help="reference, published or a folder.")] = REFERENCE,
    ledger: Annotated[str | None, typer.Option(help="published, or a ledger file.")] = None,
    out: Annotated[Path, typer.Option(help="The file to send us.")] = Path("cl33-doctor.json"),
    device: Device = "cpu",
    trust_code: TrustCode = False,
    adapter: Adapter = None,
) -> None:
    """Say what an audit would measure, and write one file to send us. No long pass is run."""
    from cl33.audit.facts import versions
    from cl33.foreign.draft import draft_adapter
    from cl33.measure.devices import available_device, device_name, precision
    from cl33.runtime.checkup import MODEL, PROBE, check_lines, check_up

    opened = Bundle.open(bundle, ledger, settings(trust_code, adapter))
    _check_output(out, opened)
    machine = {"device": device_name(available_device(device))}
    checkpoints, draft, binds = {}, "", True
    for name, entry in opened.ledger.checkpoints.items():
        opened.unload_all_but(name, device)
        subject = opened.subject(name, device=device)
        checks = check_up(subject, bool(entry.probe), () if entry.hub else INNER_CUTS)
        for line in check_lines(subject.weights.name, checks):
            say(line)
        checkpoints[subject.weights.name] = seen = _description(subject, checks)
        for problem in (one.problem for one in checks if one.what in (MODEL, PROBE)):
            binds &= problem is None
            if not draft and (findings := getattr(problem, "findings", None)) is not None:
                draft = draft_adapter(
                    findings, str(problem), seen.get("probe", {}).get("tensors", {})
                )

    facts = {
        "environment": versions() | machine | precision(),
        "bundle": opened.name,
        "files": dict(sorted(opened.tree.found.items())),
        "differences from our pins": differences_from_pins(opened.tree),
        "checkpoints": checkpoints,
    }
    write_text(out, json.dumps(_without_folders(facts, opened), indent=1) + "\n")
    say(f"wrote {out}, which holds no weights; send it to us if something is not measured")
    path = out.with_name(f"{out.stem}-adapter.py")
    if draft and path.exists():
        say(f"kept {path}; delete it to get a fresh draft of an adapter")
    elif draft:
        write_text(path, _without_folders(draft, opened))
        say(f"wrote {path}: settle its TODOs, then pass it as --adapter")
    raise typer.Exit(0 if binds else 1)


def _check_output(out: Path, bundle: Bundle) -> None:
    folder = bundle.tree.folder
    inputs = [bundle.ledger_path]
    inputs += [folder / name for name in (*bundle.tree.hashes, "SHA256SUMS")] if folder else []
    if out.is_dir() or out.resolve() in {path.resolve() for path in inputs}:
        raise AuditError(f"{out}: is a folder, or a file of the bundle; name another with --out")


def _description(subject: "Subject", checks: list["Check"]) -> dict[str, Any]:
    weights = subject.weights
    seen: dict[str, Any] = {"checks": {what: str(problem or "ok") for what, problem in checks}}
    for key, attribute in (("model", "checkpoint"), ("probe", "probe_checkpoint")):
        try:
            seen[key] = _contents(getattr(weights, attribute))
        except AuditError:  # the checks give the cause
            continue
    problem = checks[0].problem
    findings = getattr(problem or weights.binding, "findings", {})
    module = {"module": repr(findings["module"]).splitlines()} if "module" in findings else {}
    return seen | {"evidence": weights.evidence, "search": findings | module}


def _contents(checkpoint: "Checkpoint") -> dict[str, Any]:
    from cl33.bundle.probe_scores import leaves

    def shape(value: Any) -> str:
        is_tensor = hasattr(value, "shape")
        return f"{value.dtype} {tuple(value.shape)}" if is_tensor else repr(value)[:200]

    # A list may hold numbers that were learned, so only its last item is kept.
    metadata = {".".join(path): shape(value) for path, value in leaves(checkpoint.metadata)}
    return {
        "tensors": {key: shape(one) for key, one in checkpoint.state.items()},
        "other": metadata,
    }


def _without_folders(value: Any, bundle: Bundle) -> Any:
    """Takes the names of local folders out of every string, since they can name the user."""
    if isinstance(value, dict):
        return dict(_without_folders(list(item), bundle) for item in value.items())
    if isinstance(value, list):
        return [_without_folders(item, bundle) for item in value]
    if not isinstance(value, str):
        return value
    folders = [bundle.tree.folder, Path.cwd(), Path(tempfile.gettempdir()), Path.home()]
    for folder in sorted(filter(None, folders), key=lambda path: -len(str(path))):
        if folder.parent != folder:
            value = re.sub(rf"{re.escape(str(folder))}(?![\w.-])", "…", value)
    return _HOME.sub("~", value)
