import pytest
import torch

from cl33.api import Bundle, Settings, open_bundle
from cl33.model.lm import OperatorLM
from tests.support import checkpoint_of, rehash


@pytest.fixture
def emitted(monkeypatch):
    """The number of rows of each run of the emitter."""
    sizes, emit = [], OperatorLM.emit
    monkeypatch.setattr(OperatorLM, "emit", lambda m, ids: sizes.append(len(ids)) or emit(m, ids))
    return sizes


def test_planned_cuts_share_one_run_of_the_emitter_and_are_remembered(tiny, emitted):
    subject = open_bundle(tiny).subject(slice="frozen")
    subject.plan("ops_off", "eta_off")
    ratios = [subject.ratio(cut) for cut in ("ops_off", "eta_off", "ops_off")]
    assert emitted == [10, 1, 1] and ratios[0] == ratios[2]  # the ones are the checks by forward


def test_a_batch_that_does_not_fit_is_halved(tiny, monkeypatch):
    truth, emit = open_bundle(tiny).subject(slice="frozen").score().perplexity, OperatorLM.emit

    def cramped(model, ids):
        if len(ids) > 3:
            raise torch.OutOfMemoryError
        return emit(model, ids)

    monkeypatch.setattr(OperatorLM, "emit", cramped)
    assert open_bundle(tiny).subject(slice="frozen").score().perplexity == pytest.approx(truth)


def test_resuming_reuses_whole_rows_and_no_damaged_or_stale_one(mine, tmp_path, emitted):
    def run():
        emitted.clear()
        subject = Bundle.open(mine, settings=Settings(resume=tmp_path / "r")).subject(
            slice="frozen"
        )
        return subject.score().perplexity, list(subject.passes.notes)

    first, notes = run()
    assert not notes and run()[0] == first and not emitted
    (path,) = (tmp_path / "r").iterdir()
    path.write_bytes(path.read_bytes().replace(b"[2, ", b"[2, 1")[:-4])
    again, notes = run()
    assert again == pytest.approx(first) and emitted[0] == 2 and "8 of 10 rows" in notes[0]
    with checkpoint_of(mine / "lm.pt") as saved:
        saved["model_state"]["head_bias"][0] += 1
    rehash(mine)
    assert run()[0] != first and emitted[0] == 10


def test_the_untrained_control_gives_the_weights_back(tiny):
    subject = open_bundle(tiny).subject(slice="frozen")
    ids = subject.ids[:1, :8].long()
    before = subject.model.forward(ids)
    with subject.untrained():
        assert subject.model.forward(ids).std() < 0.2 < before.std()
    assert subject.model.forward(ids).equal(before)
