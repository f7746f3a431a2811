import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cl33.api import Decoding, Record, Settings
from cl33.measure import tiles
from cl33.measure.decoding import decode_rows
from cl33.runtime.bundle import Bundle
from cl33.studies import yardsticks


@pytest.mark.parametrize(("batch", "tile"), [(5, (37, 13)), (1, (7, 4)), (24, (1024, 66))])
def test_the_decoder_agrees_with_full_logits(tiny, monkeypatch, batch, tile):
    monkeypatch.setattr(tiles, "CPU_TILE", tile)
    subject = Bundle.open(tiny, settings=Settings(batch_rows=batch)).subject(slice="heldout")
    ids = subject.ids.long()
    record = torch.cat([stream.flatten(2) for stream in subject.model.emit(ids)], -1)
    logits = subject.probe(record.half().float())
    hits, decoding = logits.topk(5).indices == ids[..., None], subject.decode()
    assert 0.5 < decoding.top1 < 1 and decoding.positions == ids.numel()
    assert decoding.top1 == hits[..., 0].sum().item() / ids.numel()
    assert decoding.top5 == hits.sum().item() / ids.numel()
    assert decoding.of_source("beta").top1 == hits[8:16, :, 0].sum().item() / (8 * 32)
    nats = F.cross_entropy(logits.flatten(0, 1), ids.flatten()).item()
    assert decoding.ce_bits == pytest.approx(nats / math.log(2), abs=1e-4)


def test_a_wide_heads_larger_tiles_agree_with_full_logits(monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE", (8, 4))
    monkeypatch.setattr(tiles, "WIDE_TILE_TOKENS", 13)
    random = torch.Generator().manual_seed(0)
    features, weight = torch.randn(2, 30, tiles.WIDE_INPUTS, generator=random) / 4
    head, targets = tiles.AffineHead(weight, None), torch.arange(30)
    scan, logits = tiles.scan_vocabulary(head, features, targets, 30, top=6), head(features)
    losses = F.cross_entropy(logits.double(), targets, reduction="none")
    assert scan.top_tokens.equal(logits.topk(6).indices) and scan.losses.allclose(losses, atol=1e-5)


def decoded(logits, ids):
    probe = SimpleNamespace(read=lambda _: logits, head=tiles.columns, vocab_size=logits.shape[1])
    record = Record(*[torch.zeros(1, len(ids), 1, 15)] * 3)
    return Decoding(decode_rows(probe, record, ids[None]), ids[None].numpy())


def test_a_near_tie_may_count_either_way():
    logits = 5 * torch.eye(10)
    logits[3, 4] = 5 + 5e-4
    assert decoded(logits, torch.arange(10)).top1.span == (0.9, 1.0)
    logits[3, 4] = 5 + 2e-3
    assert decoded(logits, torch.arange(10)).top1.span == (0.9, 0.9)


def test_a_probe_that_ties_everywhere_gets_no_benefit():
    assert decoded(torch.zeros(10, 10), torch.arange(10)).top1.span[1] <= 0.1


def test_nan_logits_do_not_count_as_naming_token_zero():
    decoding = decoded(torch.full((4, 10), torch.nan), torch.zeros(4, dtype=torch.int64))
    assert all(map(math.isnan, (decoding.top1, decoding.top5, yardsticks.shuffled_top1(decoding))))


def test_yardsticks_known_by_construction():
    ids = np.array([[9, 0, 0, 1, 1], [9, 2, 2, 3, 3]])
    assert yardsticks.unigram_perplexity(ids) == pytest.approx(4)
    assert yardsticks.majority_rate(np.array([[1, 1, 1, 2]])) == 0.75
    tokens = torch.tensor([0, 0, 0, 1, 2, 3])
    decoding = decoded(5 * torch.eye(8)[[0, 0, 0, 1, 7, 7]], tokens)
    assert yardsticks.top1_by_frequency(decoding, "1") == pytest.approx(1 / 3)
    assert yardsticks.top1_by_frequency(decoding, "2_up") == 1
    assert yardsticks.shuffled_top1(decoded(5 * torch.eye(200), torch.arange(200))) < 0.03


def test_a_tie_reaches_only_what_whole_positions_can_give():
    logits = 5 * torch.eye(10)
    logits[3, 4] = 5
    top1 = decoded(logits, torch.arange(10)).top1
    assert top1.distance(0.895, 0.905) == top1.distance(0.995, 1.005) == 0
    assert top1.distance(0.945, 0.955) == pytest.approx(0.045)
