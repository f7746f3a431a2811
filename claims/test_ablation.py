"""An ablation table: perplexity with one part of a model cut. It suits any causal LM.

The model card has no such table. These claims let a ledger state one from any paper, for an
operator model or for a plain one from the Hub. An entry's `of` names the cut.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from cl33.api import ABLATION, CUT_NAMED_BY_ENTRY, claim

if TYPE_CHECKING:
    from cl33.api import Expected, Subject


@claim("ablation.perplexity", ABLATION, "perplexity", cuts=[CUT_NAMED_BY_ENTRY])
def test_perplexity_under_a_cut(subject: Subject, expected: Expected) -> None:
    """Under one cut, or intact, the model has the stated perplexity."""
    subject.require_causal()
    expected.check(subject.score(expected.entry.of or "native").perplexity)


@claim(
    "ablation.ratio", ABLATION, "perplexity ratio", cuts=["native", CUT_NAMED_BY_ENTRY], sign="×"
)
def test_perplexity_under_a_cut_over_intact(subject: Subject, expected: Expected) -> None:
    """One cut multiplies perplexity by the stated factor."""
    subject.require_causal()
    expected.check(subject.ratio(expected.of))
