"""`cl33 bench`, which times the audit's fast path beside the plain one."""

from contextlib import nullcontext
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from cl33.cli.common import Adapter, AsJson, Device, TrustCode, open_subject, settings, show
from cl33.errors import AuditError

JOBS = {"grid": "native, ops-off, 3 cuts", "heldout": "held-out decoding"}
SPEEDUPS = {
    "speedups_same_backend": "speed-up, same back end",
    "speedups": "speed-up over stock torch",
}


def _spread(values: list[float], unit: str) -> str:
    return f"{median(values):.3g}{unit} ({min(values):.3g} to {max(values):.3g})"


def _beside_the_scripts(found: dict[str, Any] | None) -> list[str]:
    if not found:
        return []
    table = found["seconds"] | {"ours over the scripts'": found["ratio"]}
    return [
        f"{name:<28}" + "".join(f"{value:>10,.2f} {clock}" for clock, value in clocks.items())
        for name, clocks in table.items()
    ]


def _lines(found: dict[str, Any]) -> list[str]:
    lines = [
        f"{found['model']}: {found['parameters']:,} parameters; {found['binding']}",
        f"{found['device']}, {found['threads']} threads, {found['tokens']:,} tokens a job;"
        f" the median and range of {len(found['speedups']['grid'])} rounds",
    ]
    for job, ways in found["seconds"].items():
        lines += [f"{JOBS[job]:<25}{way:<26}{_spread(ways[way], ' s')}" for way in ways]
        for key, name in SPEEDUPS.items():
            lines.append(f"{JOBS[job]:<25}{name:<26}{_spread(found[key][job], '×')}")
    rates = ", ".join(f"{name}: {rate / 1e9:,.0f}" for name, rate in found["product_rates"].items())
    gaps, peak = found["gap_nats"], found["peak_bytes"]
    return [
        *lines,
        f"share of the fp32 roof: {found['roof_fraction']:.0%} with {found['back_end']}"
        f" (GFLOP/s of {rates})",
        f"the two ways {'agree' if found['agrees'] else 'DISAGREE'}: {gaps['grid']:.1g} nats a"
        f" token in the grid, {gaps['heldout']:.1g} in decoding",
        *(f"a fast path was not used: {reason}" for reason in found["gave_way"]),
        f"peak memory of both ways: {f'{peak / 1e9:.1f} GB' if peak else 'unknown'}",
        *_beside_the_scripts(found["scripts"]),
    ]


def bench(
    ckpt: Annotated[Path | None, typer.Option(help="Time this checkpoint instead.")] = None,
    probe: Annotated[Path | None, typer.Option(help="Default: the one beside --ckpt.")] = None,
    rounds: Annotated[int | None, typer.Option(min=1, help="Default: 5, as time allows.")] = None,
    device: Device = "cpu",
    as_json: AsJson = False,
    trust_code: TrustCode = False,
    adapter: Adapter = None,
) -> None:
    """Time the audit's path beside the plain one, at the published shape with random weights."""
    if (probe or adapter) and not ckpt:
        raise AuditError(f"{probe or adapter}: name its checkpoint with --ckpt")
    given = ckpt and open_subject(ckpt, device, settings(trust_code, adapter), probe, True)
    from cl33.bench.scripts import against_the_scripts
    from cl33.bench.timing import benchmark, random_subject
    from cl33.measure.devices import available_device

    available_device(device)
    with nullcontext(given) if given else random_subject(device) as subject:
        found = benchmark(subject, rounds) | {"scripts": against_the_scripts(subject.weights)}
    show(found, as_json, _lines(found))
    raise typer.Exit(0 if found["agrees"] else 1)
