"""§3.2: with the operators intact, the scan and the η-attention add little.

Where it qualifies Claim 1, the model card says that holding the scan still costs about a fifth more
perplexity, and that shuffling the scan in time or zeroing the attention costs nothing. It names no
slice, and the release has no script for these cuts.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from cl33.api import CUT_NAMED_BY_ENTRY, GRID, claim

if TYPE_CHECKING:
    from cl33.api import Expected, Subject


@claim("grid.cut", GRID, "perplexity ratio", cuts=["native", CUT_NAMED_BY_ENTRY], optional=True)
def test_perplexity_over_native_with_a_part_cut(subject: Subject, expected: Expected) -> None:
    """Cutting the scan or the attention changes perplexity by the stated factor."""
    expected.check(subject.ratio(expected.of))
