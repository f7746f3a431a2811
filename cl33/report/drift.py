"""How far a figure may move between two runs before the gate objects, by its unit."""

ABSOLUTE_DRIFT = {
    "rate": 5e-4,
    "bits": 1e-3,
    "logits": 1e-4,
    "gap": 5e-4,
    "count": 0.0,
    "similarity": 5e-3,
}
# The other units may move by a share of the figure.
RELATIVE_DRIFT = 1e-3
# The tape's figures are made of rounding errors, which differ from one kernel to the next.
ROUNDING_DRIFT = {"error": 9.0, "length": 0.5}


def drift_tolerance(value: float, unit: str, stated: float | None) -> float:
    """Returns the tolerance as a distance. `stated` is a ledger entry's own `drift`."""
    if unit in ABSOLUTE_DRIFT:
        return ABSOLUTE_DRIFT[unit] if stated is None else stated
    return abs(value) * (ROUNDING_DRIFT.get(unit, RELATIVE_DRIFT) if stated is None else stated)
