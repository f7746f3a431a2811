"""The bfloat16 screen gives fp32's tokens and loss, or gives way. Any CPU can round to bfloat16."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from cl33.measure import coarse_head, screening
from cl33.measure.coarse_head import coarse_scan
from cl33.measure.logits import Logits
from cl33.measure.screening import Screen
from cl33.measure.tiles import AffineHead
from tests.support import audit, screening_small_heads

POSITIONS, WIDTH, VOCABULARY = 96, 24, 303


@pytest.fixture(autouse=True, scope="module")
def small_heads():
    with screening_small_heads(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(screening, "BLOCK_POSITIONS", POSITIONS)
        patch.setattr(coarse_head, "TILE_TOKENS", 77)
        yield


def drawn(seed=0, scale=2.0, positions=POSITIONS):
    random = torch.Generator().manual_seed(seed)
    features = scale * torch.randn(positions, WIDTH, generator=random)
    weight = torch.randn(VOCABULARY, WIDTH, generator=random)
    logits = Logits(features, weight, torch.randn(VOCABULARY, generator=random))
    return logits, torch.randint(VOCABULARY, (positions,), generator=random)


def whole(logits):
    return F.linear(logits.features.double(), logits.weight.double(), logits.bias.double())


def screened(logits, targets, screen=None):
    with (screen := screen or Screen(True)).active():
        return logits.scan(targets, top=6), screen


def assert_as_whole(scan, logits, targets):
    truth = whole(logits)
    losses = F.cross_entropy(truth, targets, reduction="none")
    assert scan.top_tokens.equal(truth.topk(6).indices)
    assert float(scan.losses.mean()) == pytest.approx(float(losses.mean()), abs=2e-5)


def test_it_gives_the_tokens_and_loss_of_whole_logits_in_every_block():
    logits, targets = drawn(positions=3 * POSITIONS)
    logits.bias[-9:] = -torch.inf  # These pad the vocabulary.
    scan, screen = screened(logits, targets % 200)
    assert_as_whole(scan, logits, targets % 200)
    assert screen.notes == [screening.USED]


@given(st.integers(0, 99), st.floats(-4, 1), st.floats(-4, 0), st.floats(0, 30))
def test_no_position_is_vouched_for_if_rounding_hid_a_likely_token(seed, scale, spread, offset):
    logits, targets = drawn(seed, 10**scale)
    # Half of the tokens are near twins, which bfloat16 may put in any order.
    logits.weight[::2] = 3 * logits.weight[0] + 10**spread * logits.weight[::2]
    logits.bias[::2] *= 10**spread
    logits.features.add_(offset)
    scan, usable = coarse_scan(AffineHead(logits.weight, logits.bias), logits.features, targets, 6)
    truth = whole(logits)
    found = truth.gather(1, scan.top_tokens).sort(descending=True).values
    torch.testing.assert_close(found[usable], truth.topk(6).values[usable], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("likeliest", [range(0, 300, 75), range(300, 303), range(6)])
def test_the_likeliest_are_found_in_one_group_in_none_or_in_many(likeliest):
    logits, targets = drawn()
    logits.bias[likeliest] += 40
    scan, usable = coarse_scan(AffineHead(logits.weight, logits.bias), logits.features, targets, 6)
    assert usable.all() and scan.top_tokens.equal(whole(logits).topk(6).indices)


def test_positions_that_it_cannot_vouch_for_are_run_in_fp32():
    logits, targets = drawn(positions=2 * POSITIONS)
    logits.weight[::2] = 3 * logits.weight[0] + 1e-3 * logits.weight[::2]
    logits.bias[::2] = 0
    logits.features.mul_(10)
    head = AffineHead(logits.weight, logits.bias)
    coarse, usable = coarse_scan(head, logits.features, targets, 6)
    truth = logits.scan(targets, top=6)
    assert usable.any() and not coarse.top_logits.allclose(truth.top_logits, 0, 1e-4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(screening, "SAME_LOSS", 1.0)  # Only the tokens are at issue here.
        scan, screen = screened(logits, targets)
    assert screen.notes == [screening.USED]
    assert scan.top_logits.allclose(truth.top_logits, 0, 1e-4)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("part", ["features", "weight", "bias"])
def test_it_hides_no_bad_number(part, poison):
    logits, targets = drawn()
    screen = screened(logits, targets)[1]
    getattr(logits, part)[5] = poison
    losses = screened(logits, targets, screen)[0].losses
    assert losses[5].isnan() and losses.isnan().equal(logits.scan(targets).losses.isnan())


@pytest.mark.parametrize("sound_blocks", [0, 1])
@pytest.mark.parametrize(
    ("field", "error", "cause"),
    [
        ("losses", 5e-5, "loss may be off"),
        ("losses", 1e-3 * (-1) ** (torch.arange(POSITIONS) // 3), "loss may be off"),
        ("top_logits", -0.01, "likeliest"),
    ],
)
def test_a_screen_that_errs_gives_way_for_good(monkeypatch, sound_blocks, field, error, cause):
    calls = []

    def erring(*given):
        calls.append(found := coarse_scan(*given))
        getattr(found[0], field).add_(error * (len(calls) > sound_blocks))
        return found

    monkeypatch.setattr(screening, "coarse_scan", erring)
    logits, targets = drawn(positions=3 * POSITIONS)
    scan, screen = screened(logits, targets)
    assert_as_whole(scan, logits, targets)
    assert cause in screen.notes[-1] and len(calls) == sound_blocks + 1
    assert screen.was_used == bool(sound_blocks)


def test_it_stays_off_where_it_does_not_pay(monkeypatch):
    logits, targets = drawn()
    monkeypatch.setattr(screening, "LEAD", torch.inf)
    scan, screen = screened(logits, targets)
    assert scan.losses.equal(logits.scan(targets).losses)
    assert not screen.was_used and "no faster" in screen.notes[0]
    monkeypatch.setattr(screening, "cpu_has_bf16", lambda: False)
    assert screened(logits, targets)[1].notes == []


def test_the_report_says_so_and_one_flag_turns_it_off_even_when_resumed(tiny, tmp_path):
    arguments = ("-m", "core", "--device=cpu", f"--resume={tmp_path}")
    on, again = audit(tiny, *arguments), audit(tiny, *arguments)
    off = audit(tiny, *arguments, "--no-screening")
    assert screening.USED in on.report["notes"] and "screened in bfloat16" in again.out
    assert "bfloat16" not in off.out and not off.report["resumed"]
    assert on.code == off.code == 0 and on.having("pass") == off.having("pass")
