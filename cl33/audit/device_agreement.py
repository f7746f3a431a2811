"""The one result that holds a GPU's figures against the CPU's."""

from cl33.catalogue import claim_or_default
from cl33.report.gate import figure_gap
from cl33.report.schema import Row

KEY = "devices-agree"


def agreement_row(rows: list[Row]) -> Row | None:
    """Judges the largest gap, in drift tolerances. Returns None if no figure has both devices."""
    measured = {
        row.id: row
        for row in rows
        if row.measured is not None and claim_or_default(row.claim).same_on_every_device
    }
    gaps = {
        row.id: figure_gap(twin, row) / max(min(twin.drift, row.drift), 1e-12)
        for row in measured.values()
        if row.device != "cpu" and (twin := measured.get(row.id.removesuffix(row.device) + "cpu"))
    }
    if not gaps:
        return None
    worst = max(gaps, key=gaps.__getitem__)
    apart = f"{worst} is {gaps[worst]:.3g} drift tolerances from the CPU's figure"
    return Row(
        id=f"{KEY}-cpu",
        claim="integrity.devices_agree",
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
