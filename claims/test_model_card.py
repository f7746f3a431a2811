"""The model card agrees with the ledger, with itself and with the release's own two scripts.

The arithmetic runs no model, so its passes reproduce nothing. The scripts' figures are the
author's, and are never counted as ours.
"""

from cl33.api import Figure, claim, measured, rounding


@claim("integrity.model_card", "Files", "ledger's figures not found", kind="integrity")
def test_card_states_the_ledgers_figures(bundle, expected):
    """Each figure that the ledger cites from a text file stands where it is cited."""
    name, count, told = expected.of, Figure(0, "count"), ""
    if name in bundle.tree.hashes:
        missing = bundle.ledger.check_card(name, bundle.tree.verified(name))
        count, caution = Figure(len(missing), "count"), ""
        told = f"{name} does not state {', '.join(missing)}" if missing else ""
    else:
        count.cannot_fail = caution = f"the ledger cites {name}, which the manifest leaves out"
    if bundle.has_published_ledger:  # We have never seen that card, so a miss is only a caution.
        caution = told or caution
    else:
        assert measured(count) == 0, told
    assert measured(count, caution) == expected


@claim("arithmetic.ratio", "Arithmetic", "quotient", kind="arithmetic")
def test_arithmetic_of_a_printed_ratio(bundle, expected):
    """A printed ratio is the quotient of the two figures printed beside it."""
    assert rounding.ratio(bundle.ledger.given(expected.entry)) == expected


@claim("arithmetic.mean", "Arithmetic", "mean", kind="arithmetic")
def test_arithmetic_of_a_printed_mean(bundle, expected):
    """A printed overall rate is the weighted mean of the printed rates of its parts."""
    assert rounding.mean(bundle.ledger.given(expected.entry), expected.entry.weights) == expected


@claim("arithmetic.sum", "Arithmetic", "sum", kind="arithmetic")
def test_arithmetic_of_a_printed_sum(bundle, expected):
    """A printed total is the sum of its printed parts."""
    assert rounding.total(bundle.ledger.given(expected.entry), expected.entry.weights) == expected


@claim("witness.printed", "Scripts", "the script gives", kind="witness", core=True, optional=True)
def test_the_authors_script_prints_the_cards_figure(witness, expected):
    """The author's own script gives the figure on the model card."""
    assert witness.figure(expected.of) == expected


@claim("witness.agrees", "Scripts", "gap to our figures", kind="witness", core=True, optional=True)
def test_the_authors_script_differs_from_us_at_most_1e_4(witness):
    """The author's own script gives the figures that we measure."""
    assert measured(witness.disagreement()) <= 1e-4
