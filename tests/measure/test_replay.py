"""A block is replayed only where skipping it changes nothing, in the block or outside it."""

import pytest
import torch
from torch import nn

from cl33.measure.replay import Replay
from cl33.measure.scoring import SWAP, Scorer
from tests.foreign.stand_ins import subjects
from tests.support import markov_rows, tiny_model

X = torch.arange(6.0).view(2, 3)


class Block(nn.Module):
    def __init__(self, effect=lambda block, x: None):
        super().__init__()
        self.effect, self.runs, self.buffer = effect, 0, torch.zeros(2, 3)

    def forward(self, x, scale=2):
        self.runs += 1
        self.effect(self, x)
        return x * scale


def test_a_sealed_block_runs_once_for_equal_arguments_and_survives_writes_in_place():
    block = Block()
    with Replay([block]).active():
        block(X.clone()).zero_()
        block(X.clone()).zero_()
        assert block(X.clone()).equal(2 * X) and block.runs == 1
        assert block(X + 1).equal(2 * X + 2) and block(X, scale=3).equal(3 * X) and block.runs == 3
    assert block(X).equal(2 * X) and block.runs == 4


@pytest.mark.parametrize(
    "effect",
    [
        lambda block, x: setattr(block, "kept", x),
        lambda block, x: setattr(block, "kept", (x + 1)[0]),
        lambda block, x: setattr(block, "kept", x.tolist()),
        lambda block, x: setattr(block, "kept", x.numpy()),
        lambda block, x: setattr(block.buffer, "data", x + 1),
        lambda block, x: block.buffer.copy_(x),
        lambda block, x: block.buffer.data.copy_(x),
        lambda block, x: block.buffer[0].add_(x[0]),
        lambda block, x: torch.add(x, 1, out=block.buffer),
        lambda block, x: x.add_(1),
    ],
)
def test_a_block_that_lets_anything_out_runs_every_time(effect):
    block = Block(effect)
    with Replay([block]).active():
        block(X.clone()), block(X.clone())
    assert block.runs == 2


@pytest.mark.parametrize("kind", ["own", "research", "blind_c"])
def test_cuts_share_one_emitter_but_the_swap_test_runs_its_own(kind, release):
    if kind == "own":
        model, ids = tiny_model(steps=10), torch.from_numpy(markov_rows(2, 17, 0))
    else:
        subject = subjects(release(kind))[0]
        model, ids = subject.model, subject.ids[:2]
    cuts, runs = ["native", "ops_off", "Bq_off", "scan_pinned"], []
    scorer = Scorer(model, ids, torch.device("cpu"))
    alone = {cut: scorer.nats([0, 1], [cut])[cut] for cut in cuts}
    block = max(model.emitter_blocks, key=lambda one: len(list(one.modules())))
    inner = next(one for one in block.modules() if isinstance(one, nn.Linear))
    with inner.register_forward_hook(lambda *_: runs.append(1)):
        together = scorer.nats([0, 1], [*cuts, SWAP])
    assert len(runs) == 2
    assert all((together[cut] == alone[cut]).all() for cut in cuts)
