"""A range of acceptable values, as a test or a ledger states it."""

import math
from typing import NamedTuple


class Range(NamedTuple):
    """Both ends belong to it. `text` is how it was stated, such as "≥ 100" or "0.820"."""

    low: float
    high: float
    text: str
    is_printed: bool = False  # A printed figure stands for all values that round to it.

    @classmethod
    def between(cls, low: float, high: float) -> "Range":
        return cls(low, high, f"{low:g} to {high:g}")

    @classmethod
    def compared(cls, sign: str, limit: float) -> "Range":
        """Returns the values for which `value <sign> limit` is true."""
        return {
            ">=": cls(limit, math.inf, f"≥ {limit:g}"),
            ">": cls(math.nextafter(limit, math.inf), math.inf, f"> {limit:g}"),
            "<=": cls(-math.inf, limit, f"≤ {limit:g}"),
            "<": cls(-math.inf, math.nextafter(limit, -math.inf), f"< {limit:g}"),
            "==": cls(limit, limit, f"{limit:g}"),
        }[sign]

    def covers(self, low: float, high: float) -> bool:
        return self.low <= low and high <= self.high

    def shown(self, unit: str) -> str:
        return self.text + "×" * (unit == "ratio" and self.high == math.inf)
