"""The one result that holds a GPU's figures against the CPU's."""

from cl33.report.gate import figure_gap
from cl33.report.schema import Row

KEY = "devices-agree"
TRAINS_A_PROBE = "control.refit"  # Training takes another path on another device.


def agreement_row(rows: list[Row]) -> Row | None:
    """Judges the largest gap, in drift tolerances. Returns None if no figure has both devices."""
    measured = [row for row in rows if row.measured is not None and row.claim != TRAINS_A_PROBE]
    on_cpu = {(row.key, row.variant): row for row in measured if row.device == "cpu"}
    gaps = {
        row.id: figure_gap(twin, row) / max(min(twin.drift, row.drift), 1e-12)
        for row in measured
        if row.device != "cpu" and (twin := on_cpu.get((row.key, row.variant)))
    }
    if not gaps:
        return None
    worst = max(gaps, key=gaps.__getitem__)
    apart = f"{worst} is {gaps[worst]:.3g} drift tolerances from the CPU's figure"
    return Row(
        id=f"{KEY}-cpu",
        key=KEY,
        claim="integrity.devices_agree",
        label="GPU against CPU",
        kind="integrity",
        statement="A GPU gives the figures that the CPU gives.",
        verdict="pass" if gaps[worst] <= 1 else "fail",
        measured=float(f"{gaps[worst]:.3g}"),
        expected="≤ 1",
        high=1,
        unit="gap",
        drift=1,
        source=f"the largest gap among {len(gaps)} figures, in drift tolerances",
        detail="" if gaps[worst] <= 1 else f"{apart}: suspect this machine or cl33, not the model",
    )
