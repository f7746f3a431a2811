"""The swap test, the causality test and the assumptions, on a model of a few lines."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from cl33.errors import AuditError, UnmetAssumption
from cl33.measure import causality, structure
from cl33.measure.assumptions import require_assumptions
from cl33.measure.logits import Logits
from cl33.measure.protocol import BoundProbe, model_logits, recorded_pass
from cl33.oplm.record import Record

pytestmark = pytest.mark.usefixtures("each_split_on_every_row")

CPU, VOCABULARY = torch.device("cpu"), 11
RANDOM = torch.Generator().manual_seed(0)
TABLE, HEAD = torch.randn(2, VOCABULARY, 15, generator=RANDOM)
IDS = torch.randint(VOCABULARY, (6, 200), generator=RANDOM)
SHORT = IDS[:, :9]
FIRST = torch.arange(VOCABULARY) == 0  # A change to one logit, unlike one to all, is a real change.


class Toy:
    """`seen` gives the ids that the emitter sees, and `added` is added to the logits."""

    vocab_size, context = VOCABULARY, 200

    def __init__(self, seen=lambda ids: ids, added=lambda ids, edit: 0):
        self.seen, self.added = seen, added

    def emit(self, ids):
        return Record(*(TABLE[one][:, :, None] for one in (ids, ids, self.seen(ids))))

    def forward(self, ids, edit=None):
        record = edit(self.emit(ids)) if edit else self.emit(ids)
        return F.linear(record.Bs[:, :, 0], HEAD) + self.added(ids, edit)


def swap(model):
    other = structure.other_text(SHORT, list(range(6)), VOCABULARY)
    return structure.swap_gaps(model, SHORT, other, model_logits(model, SHORT), model.emit(SHORT))


def leak(model, ids=IDS, batch=2, exhaustive=False):
    trials = causality.plan_trials(*ids.shape, batch, 0, exhaustive)
    return causality.future_leak(model, ids, CPU, trials)


def peeking_at(position):
    def seen(ids):
        return torch.where(torch.arange(ids.shape[1]) == position, ids.roll(-1, 1), ids)

    return Toy(lambda ids: seen(ids) if position + 1 < ids.shape[1] else ids)


def test_the_other_text_is_a_far_row_that_differs_everywhere():
    ids = torch.tensor([[1, 10, 3], [4, 5, 6], [7, 10, 9], [4, 0, 1]])
    assert structure.other_text(ids, [0, 3], VOCABULARY).tolist() == [[7, 0, 9], [5, 5, 6]]
    assert structure.other_text(ids[:1], [0], VOCABULARY).tolist() == [[2, 0, 4]]


def test_the_swap_test_finds_the_cell_and_the_size_of_a_path():
    def added(ids, _):
        return 2e-4 * ((ids == SHORT[4]).all(1)[:, None] & (torch.arange(9) == 7))[..., None]

    gaps = swap(Toy(added=added))  # Row 4 is also the other text of row 1.
    assert (gaps > 1e-4).nonzero().tolist() == [[1, 7], [4, 7]] and gaps.max() < 3e-4
    assert not swap(Toy()).any()


def test_the_noise_of_a_hook_is_not_blamed_on_the_model():
    assert not swap(Toy(added=lambda ids, edit: 2e-4 * bool(edit))).any()


def test_a_path_that_closes_under_any_edit_does_not_pass():
    with pytest.raises(UnmetAssumption, match="an edit that changes nothing"):
        swap(Toy(added=lambda ids, edit: 0 if edit else 1e-3 * F.one_hot(ids, VOCABULARY)))


def test_state_is_not_mistaken_for_a_path_or_a_leak():
    calls = []
    model = Toy(added=lambda ids, edit: calls.append(1) or 1e-3 * len(calls) * FIRST)
    for check in (swap, leak, lambda model: causality.require_causal(model, CPU, "toy")):
        with pytest.raises(UnmetAssumption, match="not repeatable"):
            check(model)


def test_a_nan_is_never_a_gap_of_zero():
    model = Toy(added=lambda ids, edit: torch.where(ids == 3, torch.nan, 0)[..., None])
    assert swap(model).max().isnan() and leak(model, SHORT) != leak(model, SHORT)


def test_the_published_slice_gets_the_splits_that_the_docs_name():
    def tried(seed):
        trials = causality.plan_trials(24, 1024, 1, seed, False)
        splits = {split for trial in trials for some in trial.passes for split in some}
        assert all(max(map(max, trial.passes)) < trial.length for trial in trials)
        assert sum((1 + len(one.passes)) * one.length for one in trials) < 53 * 1024
        behind = [range(min(map(min, one.passes)), one.length) for one in trials[:5]]
        assert set().union(*behind) == set(range(1, 1024))
        assert causality.coverage(trials, 1024) == "114 splits"
        return splits

    edges = {edge + side for edge in range(64, 1024, 64) for side in (-1, 0, 1)}
    assert tried(0) > {*range(1, 65), *edges, 1023} and tried(0) == tried(0) != tried(1)


@pytest.mark.parametrize(("rows", "batch"), [(24, 1), (24, 5), (1, 4)])
def test_exhaustive_tries_every_split_at_full_length(rows, batch):
    trials = causality.plan_trials(rows, 300, batch, 0, True)
    splits = {split for trial in trials for some in trial.passes for split in some}
    assert splits == set(range(1, 300)) and {trial.length for trial in trials} == {300}
    assert causality.coverage(trials, 300) == "every split"
    assert sorted(row for trial in trials for row in trial.rows) == list(range(rows))


def test_full_batches_come_first_and_one_position_has_no_split():
    assert all(len(causality.plan_trials(5, 900, 4, seed, False)[0].rows) == 4 for seed in range(6))
    with pytest.raises(AuditError, match="no future"):
        causality.plan_trials(5, 1, 4, 0, False)


@pytest.mark.parametrize("position", [0, 31, 62, 63, 64, 126, 127, 128, 191, 198])
def test_a_leak_at_a_named_split_is_found_and_located(position):
    found = leak(peeking_at(position))
    assert found > 0.1 and found.worst.endswith(f"before position {position + 1}")


def test_a_sound_model_has_no_leak_and_exhaustive_finds_any():
    sound = leak(Toy(), SHORT)
    assert (sound, sound.unit, sound.covered) == (0, "logits", "every split")
    assert leak(Toy()) == 0 and leak(peeking_at(101), exhaustive=True) > 0.1


def test_a_leak_into_the_logits_alone_or_in_batches_alone_is_found():
    def next_token(ids):
        return F.one_hot(F.pad(ids[:, 1:], (0, 1)), VOCABULARY)

    assert leak(Toy(added=lambda ids, _: 2e-4 * next_token(ids)), SHORT) > 1e-4
    assert leak(Toy(added=lambda ids, _: 2e-4 * next_token(ids) * (len(ids) > 1)), SHORT) > 1e-4
    with pytest.raises(UnmetAssumption, match="other rows of the batch"):
        leak(Toy(added=lambda ids, _: 2e-4 * next_token(ids.flip(0))), SHORT)


def convolved(ids, size=3000):
    """A causal convolution by FFT, whose fp32 rounding depends on the whole row."""
    time, signal = ids.shape[1], (size * TABLE[ids][..., :VOCABULARY]).float()
    kernel = torch.fft.rfft(0.5 ** torch.arange(time)[:, None], 2 * time, 0)
    return torch.fft.irfft(torch.fft.rfft(signal, 2 * time, 1) * kernel, 2 * time, 1)[:, :time]


def test_rounding_is_no_leak_and_hides_no_smaller_one():
    changed = torch.cat([SHORT[:, :5], IDS[:, 20:24]], 1)
    assert (convolved(SHORT) - convolved(changed))[:, :5].abs().max() > 5e-4
    assert leak(Toy(added=lambda ids, _: convolved(ids)), SHORT) < 1e-9
    kept = torch.zeros(9, VOCABULARY)

    def with_a_leak_through_a_buffer(ids, _):
        kept[3].copy_(2e-4 * FIRST * (ids[0, 4] == SHORT[2, 4]))
        return convolved(ids) + kept

    found = leak(Toy(added=with_a_leak_through_a_buffer), SHORT, batch=1)
    assert found == pytest.approx(2e-4, rel=1e-3)


def test_a_shift_of_all_logits_is_no_leak_and_a_large_change_is_never_rounding():
    assert leak(Toy(added=lambda ids, _: 1000 + 1e-2 * ids[:, -1:, None]), SHORT) < 1e-4

    def only_in_fp32(ids, _):
        return ids[:, -1:, None] * FIRST * (TABLE[ids].dtype == torch.float32)

    assert leak(Toy(added=only_in_fp32), SHORT) > 1


def test_a_doubt_that_float64_cannot_settle_is_no_verdict():
    def added(ids, _):
        if TABLE[ids].dtype == torch.float64:
            raise RuntimeError("no such kernel")
        return convolved(ids)

    with pytest.raises(AuditError, match=r"may be rounding.*no such kernel"):
        leak(Toy(added=added), SHORT)


@pytest.mark.parametrize(("token", "count", "shift"), [(5, 1, -1), (5, 1, 0), (7, 60, -1)])
def test_splits_lie_on_both_sides_of_a_rare_token_and_of_an_end_of_text(token, count, shift):
    ids = IDS % 4 + 7 * (IDS > 8)
    ids[ids == 7] = 0
    ids[4, 101 : 101 + count] = token
    ids[:2, :4] = torch.tensor([4, 4, 6, 6])

    def seen(some):  # The position at `shift` from the token sees one step ahead.
        peeks = F.pad(some == token, (0, 1))[:, -shift:][:, : some.shape[1]]
        return torch.where(peeks, F.pad(some[:, 1:], (0, 1)), some)

    found = causality.future_leak(Toy(seen), ids, CPU, causality.token_trials(ids, [7, None], 0))
    assert found > 0.1 and "row 4" in found.worst


def test_a_masked_model_is_refused_and_rounding_in_large_logits_is_not():
    def pooled(size, base=0):
        return Toy(added=lambda ids, _: base + size * ids[:, -1:, None] * FIRST)

    causality.require_causal(pooled(1e-4, 100), CPU, "toy")
    with pytest.raises(AuditError, match="toy: not a causal LM"):
        causality.require_causal(pooled(1e-3), CPU, "toy")


def assume(model, text=SHORT):
    other = (text + 1) % VOCABULARY
    require_assumptions(lambda ids: model_logits(model, ids), text, other, "toy")


@pytest.mark.parametrize(("row", "source"), [(0, 1), (1, 0), (3, 1), (1, 5), (4, 0), (2, 3)])
def test_any_one_row_that_sees_any_other_is_found(row, source):
    def added(ids, _):
        mine = (torch.arange(len(ids)) == row)[:, None, None]
        return 1e-3 * mine * F.one_hot(ids[source % len(ids)], VOCABULARY)

    with pytest.raises(UnmetAssumption, match=r"toy lets .* replacing other rows"):
        assume(Toy(added=added))


def test_the_batchs_size_and_the_call_before_are_found_and_one_row_has_no_neighbour():
    sized, before = Toy(added=lambda ids, _: 0.1 * len(ids) * torch.arange(VOCABULARY)), [SHORT]
    with pytest.raises(UnmetAssumption, match="alone, its loss differs"):
        assume(sized)
    assume(sized, SHORT[:1])
    assume(Toy())
    with pytest.raises(UnmetAssumption, match="toy is not repeatable"):
        assume(Toy(added=lambda ids, _: before.append(ids) or 2e-4 * before[-2][0, 0]))


def test_a_probe_that_remembers_the_text_and_a_switch_that_does_less():
    last = []

    def emit(ids):
        last.append(ids)
        return Toy().emit(ids)

    def side_channel(read):
        decoder = SimpleNamespace(read=read, head=lambda x: x, vocab_size=VOCABULARY)
        return structure.probe_side_channel(BoundProbe(decoder, emit), SHORT, (SHORT + 1) % 11)

    honest = side_channel(lambda captured: captured[:, :VOCABULARY])
    assert (honest, honest.covered) == (0, "the first 6 rows")
    assert side_channel(lambda _: F.one_hot(last[-1].flatten(), VOCABULARY).float()) == 1
    zeroed = structure.switch_gap(Toy(), lambda ids: 0 * Toy().forward(ids), IDS, CPU)
    assert (zeroed, zeroed.covered) == (0, "200 positions of the first row")
    assert structure.switch_gap(Toy(), Toy().forward, IDS, CPU) > 1


def test_a_recorded_pass_gives_the_record_from_before_the_edit():
    logits, record = recorded_pass(Toy(), SHORT, lambda seen: seen._replace(Bs=seen.Bs.zero_()))
    assert record.Bs.equal(Toy().emit(SHORT).Bs) and not logits.features.any()


@pytest.mark.parametrize("rows", [2, 3, 5])
def test_the_last_row_of_any_batch_is_held_apart_from_the_first(rows):
    def added(ids, _):
        is_first = (torch.arange(len(ids)) == 0)[:, None, None]
        return 1e-3 * is_first * F.one_hot(ids[-1], VOCABULARY)

    with pytest.raises(UnmetAssumption, match="replacing other rows"):
        assume(Toy(added=added), SHORT[:rows])


@pytest.mark.parametrize("row", [0, 5])
def test_the_first_and_the_last_row_are_each_run_alone(row):
    def added(ids, _):
        is_it = (ids == SHORT[row]).all(1)[:, None, None]
        return 0.1 * is_it * (len(ids) == 1) * torch.arange(VOCABULARY)

    with pytest.raises(UnmetAssumption, match="alone"):
        assume(Toy(added=added))


def test_a_sound_head_with_a_bias_and_a_nan_break_no_assumption():
    def run(ids):
        return Logits(TABLE[ids].flatten(0, 1), HEAD, torch.arange(float(VOCABULARY)))

    require_assumptions(run, SHORT, (SHORT + 1) % VOCABULARY, "toy")
    broken = Toy(added=lambda ids, _: torch.nan)
    assume(broken)
    causality.require_causal(broken, CPU, "toy")
    assert not swap(Toy()).isnan().any() and swap(broken).isnan().all()


def test_state_that_only_another_text_leaves_behind_is_not_called_a_path():
    others = []

    def added(ids, _):
        others.extend([] if ids.equal(SHORT) else [ids])
        return 2e-4 * len(others)

    with pytest.raises(UnmetAssumption, match="not repeatable"):
        swap(Toy(added=added))


@pytest.mark.parametrize("position", [0, 7, 14])
def test_the_quick_look_tries_the_first_a_middle_and_the_last_split(position):
    def added(ids, _):
        return (torch.arange(16) == position)[:, None] * ids.roll(-1, 1)[..., None] * FIRST

    with pytest.raises(AuditError, match="not a causal LM"):
        causality.require_causal(Toy(added=added), CPU, "toy")


def test_drawn_splits_are_new_ones_and_two_ids_have_one_split():
    trials = causality.plan_trials(24, 200, 4, 0, False)
    fixed, drawn = (
        {s for one in some for p in one.passes for s in p} for some in (trials[:2], trials[2:])
    )
    assert drawn and not fixed & drawn
    assert leak(Toy(), IDS[:1, :2]).covered == "every split"
