"""A pass whose last product is put off gives exactly what the model's own code gives."""

import pytest
import torch
import torch.nn.functional as F

from cl33.bench.timing import count_operations
from cl33.measure.logits import Logits, logits_of

RANDOM = torch.Generator().manual_seed(0)
X, WEIGHT, BIAS = (torch.randn(shape, generator=RANDOM) for shape in [(2, 3, 4), (7, 4), (7,)])


def padded():
    logits = F.linear(X, WEIGHT)
    logits[..., 5:] = -torch.inf
    return logits


def changed_afterwards():
    features, bias = X.clone(), BIAS.clone()
    logits = F.linear(features, WEIGHT, bias)
    features.zero_(), bias.zero_()
    return logits


def read_unseen():
    logits = F.linear(X, WEIGHT)
    with torch._C.DisableTorchFunction():
        return logits * 2


def asked_about():
    logits = F.linear(X, WEIGHT)
    assert (logits.shape, logits.size(-1), logits.dtype, len(logits)) == ((2, 3, 7), 7, X.dtype, 2)
    return logits.contiguous().float()[..., :]


@pytest.mark.parametrize(
    ("run", "is_put_off"),
    [
        (lambda: F.linear(X, WEIGHT, BIAS), True),
        (lambda: X @ WEIGHT.T, True),
        (lambda: F.linear(X.flatten(0, 1), WEIGHT).view(2, 3, 7), True),
        (changed_afterwards, True),
        (asked_about, True),
        (lambda: 30 * (F.linear(X, WEIGHT) / 30).tanh(), False),
        (lambda: F.linear(X.transpose(0, 1), WEIGHT).transpose(0, 1), False),
        (lambda: F.linear(X, WEIGHT)[[1, 0]], False),
        (lambda: torch.stack([F.linear(X, WEIGHT), F.linear(2 * X, WEIGHT)]).sum(0), False),
        (lambda: F.linear(X, WEIGHT).half(), False),
        (lambda: F.linear(X, WEIGHT, X[..., :1].expand(2, 3, 7)), False),
        (padded, False),
        (read_unseen, False),
    ],
)
def test_the_logits_are_the_models_own(run, is_put_off):
    logits = logits_of(run, 6, 7)
    assert (logits.weight is not None) == is_put_off
    torch.testing.assert_close(logits.head(logits.features), run().flatten(0, 1))


def test_gaps_see_features_weights_biases_and_nans_but_not_padding():
    features = X.flatten(0, 1)
    ours, moved = Logits(features, WEIGHT, BIAS), features.clone()
    moved[2] += 1
    moved[4, 0] = torch.nan
    gaps = ours.gaps(Logits(moved, WEIGHT, BIAS))
    assert gaps[2] == pytest.approx(WEIGHT.sum(1).abs().max().item(), 1e-5) and gaps[4].isnan()
    assert gaps[[0, 1, 3, 5]].tolist() == [0] * 4
    assert ours.gaps(Logits(moved, WEIGHT, BIAS), torch.arange(6) < 2).tolist() == [0] * 6
    assert ours.gaps(Logits(features, WEIGHT, BIAS + 1)).min() > 0.99
    assert (
        ours.gaps(Logits(features, WEIGHT)).min()
        > 0
        < ours.gaps(Logits(features, -WEIGHT, BIAS)).min()
    )
    whole = Logits(padded().flatten(0, 1))
    assert whole.gaps(whole).tolist() == [0] * 6 and whole.gaps(ours).isinf().all()


def test_equal_features_run_no_head_though_a_missing_bias_is_written_as_zeros():
    features = torch.ones(6, WEIGHT.shape[1])
    ours, theirs = Logits(features, WEIGHT), Logits(features, WEIGHT.clone(), 0 * BIAS)
    assert count_operations(lambda: ours.gaps(theirs)) == 0
    assert count_operations(lambda: ours.gaps(Logits(features, WEIGHT, BIAS))) > 0
