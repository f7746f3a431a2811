"""§3.2: with the operators intact, the scan and the η-attention add little.

The model card says that holding the scan still costs about a fifth more perplexity, and that
shuffling the scan in time or zeroing the attention costs nothing. It names no slice, and the
release has no script for these cuts.
"""

from cl33.api import CUT_NAMED_BY_ENTRY, GRID, claim


@claim("grid.cut", GRID, "perplexity", cuts=[CUT_NAMED_BY_ENTRY], optional=True, unit="ratio")
def test_cutting_the_scan_or_the_attention_costs_what_is_stated(subject, expected):
    """Cutting the scan or the attention multiplies perplexity by the stated factor."""
    assert subject.ratio(expected.of) == expected
