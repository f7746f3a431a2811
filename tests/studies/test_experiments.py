"""The experiments in a whole audit: on our model and a foreign one, sound and with a fault."""

import shutil

import numpy as np
import pytest
import torch.nn.functional as F

from cl33 import paths
from cl33.api import open_bundle
from cl33.bundle.release import END_OF_TEXT
from cl33.models.designs import OperatorLM
from cl33.text.tokenizer import encode
from tests.support import audit, checkpoint_of, rehash, rewrite, through_its_parts

ONLY = ("--trust-code", "--device=cpu", "--studies", "-k", "test_inversion or test_tape")


def figures(folder):
    rehash(folder)
    return {key: row["measured"] for key, row in audit(folder, *ONLY).rows.items()}


def test_they_run_on_a_foreign_model_and_are_never_a_pass(foreign):
    result = audit(foreign, *ONLY)
    assert result.code == 0 and result.having("unmeasured") == {"verbatim-characters"}
    assert len(result.having("reported")) == len(result.rows) - 1 == 16
    assert all("our protocol" in row["source"] for row in result.rows.values())
    assert result.rows["tape-drift-1"]["measured"] < 1e-3


def test_bits_gained_are_those_of_whole_logits(tiny):
    subject = open_bundle(tiny).subject(slice="heldout")
    ids = subject.ids.long()
    told = (
        subject.model.forward(ids[:, :-1]),
        subject.probe(subject.model.emit(ids).captured())[:, 1:],
    )
    model, probe = (F.cross_entropy(one.flatten(0, 1), ids[:, 1:].flatten()) for one in told)
    measured = audit(tiny, "--studies", "-k", "bits_gained").rows["bits_gained"]["measured"]
    assert measured == pytest.approx(float(model - probe) / np.log(2), abs=1e-4)


def test_a_probe_of_another_model_gains_nothing_and_reads_nothing(mine, probe_of_another_model):
    sound = figures(mine)
    shutil.copy(probe_of_another_model, mine)
    wrong = figures(mine)
    assert wrong["bits_gained"] < sound["bits_gained"] - 3 and wrong["verbatim-passages-row"] == 0
    for key in ("verbatim-tokens", "substitution-named"):
        assert wrong[key] < 0.2 and sound[key] > 0.4
    assert sound["substitution-prefix_kept"] == 1


def test_an_emitter_that_looks_ahead_loses_the_prefix(mine, monkeypatch):
    emit = OperatorLM.emit
    through_its_parts(monkeypatch)
    monkeypatch.setattr(OperatorLM, "emit", lambda lm, ids: emit(lm, ids.roll(-1, 1)))
    assert figures(mine)["substitution-prefix_kept"] < 0.3


def test_a_model_that_emits_nothing_has_a_perfect_tape(mine):
    with checkpoint_of(mine / "lm.pt") as saved:
        saved["model_state"]["emitter.streams.weight"].zero_()
    found = figures(mine)
    assert (found["tape-longest-fp32"], found["tape-drift-32"]) == (32, 0)


def test_the_tape_takes_the_rotors_that_the_model_really_applies(foreign):
    assert figures(foreign)["tape-longest-fp32"] > 0
    rewrite(foreign / "so33.py", ".contiguous())", ".contiguous()) * 1.002")
    slightly_off = figures(foreign)
    assert slightly_off["tape-drift-1"] == pytest.approx(0.004, rel=0.05)
    rewrite(foreign / "so33.py", "1.002", "torch.linspace(1, 2, 6)")
    no_rotors = figures(foreign)
    assert no_rotors["tape-drift-1"] is None and no_rotors["bits_gained"] is not None


def test_the_table_of_characters_is_the_tokenizers(tokenizer):
    """A byte-level token spells a UTF-8 continuation byte as one of 64 letters."""
    pieces = tokenizer.pre_tokenizer.pre_tokenize_str("".join(map(chr, range(128, 192))))
    continuations = set("".join(piece for piece, _ in pieces)[1::2])
    spelled = map(tokenizer.id_to_token, range(END_OF_TEXT))
    truth = [sum(letter not in continuations for letter in token) for token in spelled]
    lengths = np.load(paths.TOKEN_CHARACTERS)
    assert lengths.tolist() == [*truth, 0]
    text = "Naïve café, 東京 🙂\n"
    assert lengths[encode([text], tokenizer)[0]].sum() == len(text)
