import math

import numpy as np
import pytest

from cl33.measure import rounding
from cl33.measure.figure import Figure


@pytest.mark.parametrize("rows", [8, 24])
def test_intervals_cover_the_truth_95_times_in_100(rows):
    random, counts, trials = np.random.default_rng(0), np.full(rows, 100.0), 400
    covered = np.zeros(3)
    for _ in range(trials):
        loss = random.normal(4, 0.5, rows)
        native = Figure.pooled(100 * loss, counts, "perplexity")
        off = Figure.pooled(100 * (loss + random.normal(5, 0.2, rows)), counts, "perplexity")
        rate = Figure.pooled(random.binomial(100, random.beta(16, 4, rows)), counts, "rate")
        truths = ((native, math.exp(4)), (off / native, math.exp(5)), (rate, 0.8))
        covered += [(ends := one.interval())[0] <= truth <= ends[1] for one, truth in truths]
    assert covered / trials == pytest.approx([0.95] * 3, abs=0.033)  # three standard errors


def test_ratios_and_differences_are_paired_by_row():
    nats, counts = np.random.default_rng(0).normal(40, 10, 12), np.full(12, 10.0)
    a, b = (Figure.pooled(sums, counts, "perplexity") for sums in (nats + 10, nats))
    assert (a / b).interval() == pytest.approx((math.e, math.e))
    a, b = (Figure.pooled(sums, counts, "bits") for sums in (nats + 10, nats))
    assert (a - b).interval() == pytest.approx((1, 1))
    assert a.interval() == a.interval() and a.interval()[1] - a.interval()[0] > 0.5


def test_too_few_rows_give_no_interval():
    assert Figure.pooled(np.arange(7.0), np.ones(7), "rate").interval() is None


def test_a_ratio_with_an_infinite_term_is_not_finite():
    finite, infinite = Figure(5.0, "perplexity"), Figure(math.inf, "perplexity")
    assert not math.isfinite(finite / infinite) and not math.isfinite(infinite / finite)


def test_rounding_is_carried_through():
    assert rounding.ratio([(10, 9, 11), (2, 1, 3)]).span == (3, 11)
    assert rounding.total([(1, 0, 2), (5, 4, 6)], [2, -1]).span == (-6, 0)
    assert rounding.mean([(1, 1, 1), (4, 4, 4)], [2, 1]) == pytest.approx(2)
