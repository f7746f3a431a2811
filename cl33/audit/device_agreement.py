"""The one row that holds a GPU's figures against the CPU's."""

from cl33.report.gate import figure_gap
from cl33.report.schema import Row

KEY = "devices-agree"
# A probe that is trained during the run takes another path on another device.
NOT_COMPARABLE = ("control.refit",)


def agreement_row(rows: list[Row]) -> Row | None:
    """The largest gap, in drift tolerances. None unless some figure was measured on both."""
    measured = {
        row.id: row for row in rows if row.measured is not None and row.claim not in NOT_COMPARABLE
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
        verdict="pass" if gaps[worst] <= 1 else "fail",
        measured=float(f"{gaps[worst]:.3g}"),
        expected="≤ 1",
        high=1,
        unit="gap",
        drift=1,
        source=f"the largest gap among {len(gaps)} figures, in drift tolerances",
        detail="" if gaps[worst] <= 1 else f"{apart}: suspect this machine or cl33, not the model",
    )
