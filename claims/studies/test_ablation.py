"""An ablation table: perplexity with one part of a model cut. It suits any causal LM.

The model card has no such table. These claims let a ledger state one from any paper, for an
operator model or for a plain one from the Hub. An entry's `of` names the cut.
"""

from cl33.api import ABLATION, CUT_NAMED_BY_ENTRY, claim


@claim("ablation.perplexity", ABLATION, "perplexity", cuts=[CUT_NAMED_BY_ENTRY], unit="perplexity")
def test_perplexity_under_a_cut(subject, expected):
    """Under one cut, or intact, the model has the stated perplexity."""
    subject.require_causal()
    assert subject.score(expected.entry.of or "native").perplexity == expected


@claim("ablation.ratio", ABLATION, "perplexity ratio", cuts=[CUT_NAMED_BY_ENTRY], unit="ratio")
def test_perplexity_under_a_cut_over_intact(subject, expected):
    """One cut multiplies perplexity by the stated factor."""
    subject.require_causal()
    assert subject.ratio(expected.of) == expected
