"""Claim 2: a probe that sees only the operators reads the text back.

The model card says that a small MLP, given one position's operators, names that position's token
about 86 times in 100. It prints that rate (top-1) for six sources of text, and their totals. We
call a transcript readable from a top-1 of 0.8.
"""

from cl33.api import CLAIM_2, Figure, claim, measured


@claim("transcript.floor", CLAIM_2, "most tokens are read back (top-1)", essential=True)
def test_probe_reads_the_text_back_with_top1_at_least_0_8(decoding):
    """The probe names the right token at least 80 times in 100."""
    assert measured(decoding.top1) >= 0.8


@claim(
    "transcript.record_only",
    CLAIM_2,
    "the probe sees nothing else",
    essential=True,
    excusable=False,
)
def test_anything_but_the_operators_moves_probe_logits_at_most_1e_4(subject):
    """The probe's output does not depend on the text that the model last read."""
    assert measured(subject.probe_side_channel()) <= 1e-4


@claim("transcript.top1", CLAIM_2, "top-1", core=True, decimals=3)
def test_top1_of_each_source_is_as_stated(decoding, expected):
    """On one source of text, the probe names the right token at the stated rate."""
    assert decoding.of_source(expected.of).top1 == expected


@claim("transcript.total_top1", CLAIM_2, "top-1, all sources", core=True)
def test_top1_of_all_sources_is_as_stated(decoding, expected):
    """Over all sources, the probe names the right token at the stated rate."""
    assert decoding.top1 == expected


@claim("transcript.total_top5", CLAIM_2, "top-5, all sources", core=True)
def test_top5_of_all_sources_is_as_stated(decoding, expected):
    """Over all sources, the right token is among the probe's first five at the stated rate."""
    assert decoding.top5 == expected


@claim("transcript.total_ce_bits", CLAIM_2, "cross-entropy in bits", core=True, unit="bits")
def test_cross_entropy_is_as_stated(decoding, expected):
    """Over all sources, the probe has the stated cross-entropy."""
    assert decoding.ce_bits == expected


@claim(
    "transcript.stored_card", CLAIM_2, "gap to the probe's stored top-1", core=True, optional=True
)
def test_top1_differs_from_the_probes_stored_score_at_most_0_0005(subject, decoding, expected):
    """On one source of text, the probe scores what its own file says, to three decimals."""
    top1, stored = decoding.of_source(expected.of).top1, round(subject.stored_top1(expected.of), 3)
    gap = Figure(round(top1.distance(stored, stored), 12), "rate")
    assert measured(gap) <= 0.0005, f"top-1 is {top1:.4f}, and its file has {stored:.3f}"
