"""The interval of a comparison is honest: simulated models that are equal seldom differ."""

import numpy as np
import pytest

from cl33.measure.intervals import Combined, Pooled, difference

TRIALS = 1000


def perplexity(losses):
    return Pooled(sums=list(100 * losses), counts=[100] * len(losses), exponential=True)


def share_that_differs(seeds, rows, seed_noise, gap=0.0, ratio=False):
    """Rows vary widely, as sources do. Each design and each run has a luck of its own on each."""
    random, differing = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        hardness, groups = random.normal(4, 1, rows), []
        for count, shift in zip(seeds, (0, gap), strict=True):
            design = hardness + shift + random.normal(0, 0.01, rows)
            runs = design + random.normal(0, seed_noise, (count, 1))
            runs = runs + 0.02 * random.standard_t(5, (count, rows))
            cut = perplexity(hardness / 2 + 7)
            groups.append([perplexity(run) for run in runs])
            if ratio:
                groups[-1] = [
                    Combined(operation="ratio", left=cut, right=one) for one in groups[-1]
                ]
        low, high = difference(*groups, by_ratio=True).interval
        differing += not low <= 0 <= high
    return differing / TRIALS


@pytest.mark.parametrize(
    ("seeds", "rows", "seed_noise", "ratio"),
    [
        ((1, 1), 12, 0, False),
        ((1, 1), 24, 0, True),
        ((2, 2), 24, 0.05, False),
        ((3, 3), 24, 0.02, True),
        ((3, 3), 12, 0, False),
        ((1, 4), 24, 0.05, False),
    ],
)
def test_equal_models_differ_about_one_time_in_twenty(seeds, rows, seed_noise, ratio):
    assert 0.02 <= share_that_differs(seeds, rows, seed_noise, ratio=ratio) <= 0.075


def test_one_seed_against_one_would_mislead_about_designs_and_a_real_gap_is_found():
    assert share_that_differs((1, 1), 24, seed_noise=0.05) > 0.5
    assert share_that_differs((3, 3), 24, seed_noise=0.01, gap=0.06) > 0.9


def test_for_a_plain_mean_it_is_the_paired_t_interval():
    from scipy import stats

    a, b = np.random.default_rng(1).random((2, 15))
    found = difference(*([Pooled(sums=list(x), counts=[1] * 15)] for x in (a, b)), by_ratio=False)
    assert found.interval == pytest.approx(stats.ttest_rel(b, a).confidence_interval())
    assert (found.a, found.b) == pytest.approx((a.mean(), b.mean()))
    assert difference([perplexity(a[:7])], [perplexity(b[:7])], by_ratio=True).interval is None
