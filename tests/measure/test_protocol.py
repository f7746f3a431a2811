"""One contract, for every kind of model."""

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from cl33.api import AuditError, open_bundle
from cl33.measure.edits import ops_off
from cl33.measure.protocol import forward_edited
from cl33.models.plain import PlainLM
from tests.support import markov_rows, tiny_model

IDS = torch.from_numpy(markov_rows(3, 19, 0))


@pytest.fixture(params=["ours", "plain", "research", "terse", "blind_a", "blind_b"])
def model(request, release):
    if request.param == "ours":
        return tiny_model()
    if request.param == "plain":
        config = GPT2Config(vocab_size=67, n_embd=16, n_layer=1, n_head=2)
        return PlainLM(GPT2LMHeadModel(config)).eval().requires_grad_(False)
    return open_bundle(release(request.param), trust_code=True).subject("chat").model


def test_the_contract(model):
    logits, record = model.forward(IDS), model.emit(IDS)
    assert logits.shape == (3, 19, model.vocab_size)
    assert all(stream.shape[:2] == IDS.shape for stream in record)
    assert len(model.embedding) == model.vocab_size
    features = model.read(record)
    torch.testing.assert_close(model.head(features), logits)
    torch.testing.assert_close(forward_edited(model, IDS.flip(0), lambda _: record), logits)
    switched_off = forward_edited(model, IDS, ops_off)
    torch.testing.assert_close(model.head(model.read(ops_off(record))), switched_off)
    assert not torch.allclose(switched_off, logits)


def test_an_edit_that_did_not_fire_is_no_result():
    model = tiny_model()
    model.forward = lambda ids, edit=None: model.head(model.read(model.emit(ids)))
    with pytest.raises(AuditError, match="never applied the edit"):
        forward_edited(model, IDS, ops_off)
