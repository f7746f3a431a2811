"""`cl33 doctor`: binds a bundle on a small sample, and writes down what it saw."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cl33.bundle.files import write_text
from cl33.bundle.outputs import check_outputs
from cl33.bundle.privacy import without_folders
from cl33.bundle.release import REFERENCE, differences_from_pins
from cl33.cli.common import Adapter, Device, TrustCode, say, settings
from cl33.cuts import INNER_CUTS
from cl33.errors import AuditError, Unbound
from cl33.runtime.bundle import Bundle

if TYPE_CHECKING:
    from cl33.foreign.checkup import Check
    from cl33.runtime.subject import Subject

# A checkpoint's strings may be access tokens. A longer key is left out, and so is a longer value
# where a message quotes it.
MAX_KEY_LENGTH, MAX_QUOTED_LENGTH = 30, 7


def doctor(
    bundle: Annotated[str, typer.Option(help="reference, published or a folder.")] = REFERENCE,
    ledger: Annotated[str | None, typer.Option(help="published, or a ledger file.")] = None,
    out: Annotated[Path, typer.Option(help="The file to send us.")] = Path("cl33-doctor.json"),
    device: Device = "cpu",
    trust_code: TrustCode = False,
    adapter: Adapter = None,
) -> None:
    """Say what an audit would measure, and write one file to send us. No long pass is run."""
    opened = Bundle.open(bundle, ledger, settings(trust_code, adapter))
    check_outputs([out])
    from cl33.audit.receipt import versions
    from cl33.foreign.checkup import check_lines, check_up
    from cl33.foreign.draft import draft_adapter
    from cl33.measure.devices import available_device, device_name, precision

    folders = {opened.tree.folder: "…"}
    machine = {"device": device_name(available_device(device))}
    checkpoints, draft, binds = {}, "", True
    for name, entry in opened.ledger.checkpoints.items():
        opened.unload_all_but(name, device)
        subject = opened.subject(name, device=device)
        checks = check_up(subject.weights, bool(entry.probe), () if entry.hub else INNER_CUTS)
        for line in check_lines(subject.weights.name, checks):
            say(line)
        checkpoints[subject.weights.name] = seen = _description(subject, checks)
        for problem in (one.problem for one in checks if one.what not in INNER_CUTS):
            binds &= problem is None
            if not draft and isinstance(problem, Unbound):
                shapes = seen.get("probe", {}).get("tensors", {})
                draft = draft_adapter(
                    getattr(subject.weights, "findings", {}), str(problem), shapes
                )

    facts = {
        "environment": versions() | machine | precision(),
        "bundle": opened.name,
        "files": dict(sorted(opened.tree.found.items())),
        "differences from our pins": differences_from_pins(opened.tree),
        "checkpoints": checkpoints,
    }
    write_text(out, json.dumps(without_folders(facts, folders), indent=1) + "\n")
    say(f"wrote {out}, which holds no weights; send it to us if something is not measured")
    path = out.with_name(f"{out.stem}-adapter.py")
    if draft and path.exists():
        say(f"kept {path}; delete it to get a fresh draft of an adapter")
    elif draft:
        write_text(path, without_folders(draft, folders))
        say(f"wrote {path}: settle its TODOs, then pass it as --adapter")
    raise typer.Exit(0 if binds else 1)


def _description(subject: "Subject", checks: list["Check"]) -> dict[str, Any]:
    from cl33.bundle.checkpoints import leaves

    weights, contents, strings = subject.weights, {}, set()
    for key, attribute in (("model", "checkpoint"), ("probe", "probe_checkpoint")):
        with suppress(AuditError):  # The checks give the cause.
            checkpoint = getattr(weights, attribute)
            contents[key] = {
                "tensors": {name: _outline(one) for name, one in checkpoint.state.items()},
                "other": _outline(checkpoint.metadata),
            }
            values = leaves([checkpoint.metadata, checkpoint.config])
            strings |= {one for _, one in values if isinstance(one, str)}
    private = sorted((one for one in strings if len(one) > MAX_QUOTED_LENGTH), key=len)

    def redacted(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(redacted, value))
        return reduce(lambda text, one: text.replace(one, "…"), reversed(private), str(value))

    findings = getattr(weights, "findings", {})
    module = {"module": repr(findings["module"]).splitlines()} if "module" in findings else {}
    return contents | {
        "checks": {what: redacted(problem or "ok") for what, problem in checks},
        "evidence": redacted(weights.evidence),
        "search": {key: redacted(one) for key, one in (findings | module).items()},
    }


def _outline(value: Any) -> Any:
    """Keeps short keys, numbers and the shapes of tensors. Of all else it keeps only the type."""
    if isinstance(value, Mapping):
        keys = (key for key in value if str(key).isidentifier() and len(str(key)) <= MAX_KEY_LENGTH)
        return {str(key): _outline(value[key]) for key in keys}
    if hasattr(value, "shape"):
        return f"{value.dtype} {tuple(value.shape)}"
    return repr(value) if isinstance(value, int | float | None) else type(value).__name__
