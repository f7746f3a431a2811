import pytest
import torch
from kingdon import Algebra
from transformers import DynamicCache

from cl33.api import Unsupported, open_bundle
from cl33.bundle.checkpoints import save_checkpoint
from cl33.models.designs import OperatorLM
from cl33.oplm import algebra
from cl33.oplm.memories import TapeMemory, WedgeMemory, earlier_states, wedge_recall
from cl33.oplm.readout import scan
from tests.support import TINY, audit, cl33, markov_rows

BOTH = TINY.model_copy(update={"wedge_memory": True, "tape_depth": 5, "attention": "record"})
VARIANTS = BOTH.model_copy(update={"wedge_memory": "pairs", "tape_reads": "steps", "layers": 0})
each_config = pytest.mark.parametrize("config", [BOTH, VARIANTS], ids=["first", "variants"])


def vectors(time):
    return torch.randn(3, 2, time, 2, 6, dtype=torch.float64, generator=torch.manual_seed(0))


def test_the_wedge_memory_is_a_naive_loop():
    keys, values, queries = vectors(7)
    decay = torch.tensor([0.5, 0.9], dtype=torch.float64)
    found = wedge_recall(keys, values, queries, decay.log())
    for now in range(7):
        truth, query = 0, queries[:, now]
        for then in range(now + 1):
            key, value = keys[:, then], values[:, then]
            read = key * algebra.inner(value, query) - value * algebra.inner(key, query)
            truth = truth + decay[:, None] ** (now - then) * read
        torch.testing.assert_close(found[:, now], truth)


def test_the_wedge_memory_is_kingdons_contraction():
    space = Algebra(signature=[int(sign) for sign in algebra.SIGNATURE], start_index=1)
    keys, values, queries = vectors(2)
    k, v, q = (
        [space.vector(one.tolist()) for one in part[0, :, 0]] for part in (keys, values, queries)
    )
    truth = (0.5 * (k[0] ^ v[0]) + (k[1] ^ v[1])) | q[1]
    found = wedge_recall(keys, values, queries, torch.tensor([0.5, 0.5]).double().log())
    assert found[0, 1, 0].tolist() == pytest.approx([getattr(truth, f"e{i}") for i in range(1, 7)])


@torch.no_grad()
def test_the_tape_returns_the_state_that_was_there_over_the_references_whole_context():
    subject = open_bundle().subject(slice="frozen")
    model = subject.model
    rotors = model.rotors(model.emit(subject.batch([0])[:, :-1]))
    states = scan(rotors, model.readout.start)
    truth = torch.cat([torch.nn.functional.normalize(model.readout.start, dim=-1)[None], states[0]])
    for back, recalled in enumerate(earlier_states(rotors, states, 1024), 1):
        assert (recalled[0, back - 1 :] - truth[: 1025 - back]).norm(dim=-1).max() < 1e-3
    assert back == 1024


@torch.no_grad()
def test_the_wedge_memory_of_pairs_reads_the_value_that_followed_a_key():
    memory, record = WedgeMemory(1, pairs=True), torch.zeros(1, 5, 45)
    memory.vectors.weight.copy_(torch.eye(18, 45))  # The record is then a key, a value and a query.
    for time, axis in enumerate([0, 6 + 3, 1, 6 + 4, 12 + 1]):  # e0, e3, e1, e4, and e1 again.
        record[0, time, axis] = 1
    assert memory(record).nonzero().tolist() == [[0, 4, 0, 4]]


@torch.no_grad()
def test_the_tape_of_steps_reads_the_step_that_an_earlier_token_made():
    memory = TapeMemory(1, 4, steps=True)
    memory.choice.weight.zero_()
    memory.choice.bias.copy_(50 * torch.eye(10)[2])  # It chooses three steps back.
    rotors = algebra.exp(0.1 * torch.randn(2, 9, 1, 15, generator=torch.manual_seed(0)))
    states = scan(rotors, torch.ones(1, 6))
    truth = torch.nn.functional.normalize(states[:, :-1] - states[:, 1:], dim=-1)
    torch.testing.assert_close(memory(torch.zeros(2, 9, 45), rotors, states)[:, 4:], truth[:, :-3])


@each_config
def test_with_both_on_nothing_bypasses_or_leaks_and_each_cut_acts(mine, config):
    torch.manual_seed(0)
    save_checkpoint(mine / "lm.pt", OperatorLM(config), config, 0)
    for name in ("ledger.toml", "probe.pt"):
        (mine / name).unlink()
    assert cl33("freeze", mine, "--studies").code == 0
    result = audit(
        mine, "--device=cpu", "--studies", "-k", "swap or causal or wedge_off or tape_off"
    )
    assert result.having("pass") == {"swap", "causal"}
    assert result.having("reported") == {"wedge_off", "tape_off"}
    assert len({1, result.rows["wedge_off"]["measured"], result.rows["tape_off"]["measured"]}) == 3


@pytest.mark.parametrize("cut", ["wedge_off", "tape_off"])
def test_a_model_without_them_leaves_their_cuts_unmeasured(tiny, cut):
    with pytest.raises(Unsupported, match=r"has no .* memory"):
        open_bundle(tiny).subject(slice="frozen").ratio(cut)


@each_config
@torch.no_grad()
def test_generation_a_token_at_a_time_keeps_the_memories(config):
    model, ids, cache = OperatorLM(config), torch.from_numpy(markov_rows(2, 9, 0)), DynamicCache()
    parts = [model.network(part, cache=cache).logits for part in ids.split([4, 1, 4], 1)]
    torch.testing.assert_close(torch.cat(parts, 1), model(ids))
