import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from cl33.api import Bundle, Settings, Unsupported, open_bundle
from cl33.measure import backend
from cl33.models.designs import OperatorLM
from cl33.runtime import passes
from cl33.studies import yardsticks
from tests.support import audit, checkpoint_of, rehash, through_its_parts


@pytest.fixture
def emitted(monkeypatch):
    """The number of rows of each run of the emitter."""
    sizes, emit = [], OperatorLM.emit
    through_its_parts(monkeypatch)
    monkeypatch.setattr(OperatorLM, "emit", lambda m, ids: sizes.append(len(ids)) or emit(m, ids))
    return sizes


def test_planned_cuts_share_their_passes_and_are_remembered(tiny, emitted):
    subject = open_bundle(tiny).subject(slice="frozen")
    subject.score("Bq_off")  # The assumptions are checked before the first pass.
    emitted.clear()
    subject.plan("ops_off", "eta_off", "scan_pinned", "swap")
    ratios = [subject.ratio(cut) for cut in ("ops_off", "eta_off", "scan_pinned", "ops_off")]
    assert subject.bypass() == 0 and ratios[0] == ratios[3]
    assert emitted == [10, 10, 10]  # These are the native, ops-off and swapped passes.


def test_a_batch_that_does_not_fit_is_halved(tiny, monkeypatch):
    truth, emit = open_bundle(tiny).subject(slice="frozen").score().perplexity, OperatorLM.emit

    def cramped(model, ids):
        if len(ids) > 3:
            raise torch.OutOfMemoryError
        return emit(model, ids)

    through_its_parts(monkeypatch)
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
    assert again == pytest.approx(first) and emitted[-1] == 2 and "8 of 10 rows" in notes[0]
    with checkpoint_of(mine / "lm.pt") as saved:
        saved["model_state"]["lm_head.bias"][0] += 1
    rehash(mine)
    assert run()[0] != first and emitted[-1] == 10


def test_the_untrained_control_gives_the_weights_back(tiny):
    subject = open_bundle(tiny).subject(slice="frozen")
    ids = subject.ids[:1, :8].long()
    before = subject.model.forward(ids)
    with subject.weights.untrained():
        assert subject.model.forward(ids).std() < 0.2 < before.std()
    assert subject.model.forward(ids).equal(before)


def test_sums_are_not_resumed_under_other_code_or_another_back_end(tiny, tmp_path, monkeypatch):
    def is_resumed():
        subject = Bundle.open(tiny, settings=Settings(resume=tmp_path / "r")).subject(
            slice="frozen"
        )
        subject.score()
        return bool(subject.passes.resumed)

    monkeypatch.setattr(backend, "product_rates", lambda: {"blas": 1.0})
    monkeypatch.setattr(passes.cl33, "__file__", str(tmp_path / "__init__.py"))
    monkeypatch.setattr(passes, "_own_code_sha256", passes._own_code_sha256.__wrapped__)
    (tmp_path / "lm.py").write_text("GELU")
    assert [is_resumed(), is_resumed()] == [False, True]
    (tmp_path / "lm.py").write_text("Tanh")
    assert [is_resumed(), is_resumed()] == [False, True]
    monkeypatch.setattr(backend, "product_rates", lambda: {"blas": 1.0, "onednn": 2.0})
    monkeypatch.setattr(backend, "_suits", lambda *_: False)
    assert not is_resumed()


def test_the_probes_controls_share_one_mean_record(tiny):
    subject, emitted = open_bundle(tiny).subject(slice="sample"), []
    subject.decode("Bs_alone")
    subject.model.emitter.backbone.register_forward_pre_hook(
        lambda _, ids: emitted.append(len(ids[0]))
    )
    subject.decode("Bq_alone")
    assert sum(emitted) == len(subject.ids)


def test_another_model_scores_a_slice_only_if_its_ids_are_the_same_tokens(tiny, monkeypatch):
    ours, theirs = (open_bundle(tiny).subject(slice="frozen") for _ in range(2))
    words = {f"w{token}": token for token in range(ours.model.vocab_size)}

    def their_ratio(vocabulary):
        spelt = {ours.weights: words | {"<added>": len(words)}, theirs.weights: vocabulary}
        monkeypatch.setattr(
            "cl33.runtime.subject.own_tokenizer", lambda one: Tokenizer(WordLevel(spelt[one]))
        )
        return yardsticks.ratio_of_another_model(ours, theirs, "ops_off")

    assert their_ratio(words) == ours.ratio("ops_off")
    with pytest.raises(Unsupported, match="the slice has ids that"):
        their_ratio({word.upper(): token for word, token in words.items()})


def test_claim_1_takes_the_same_passes_in_any_order_and_selection(tiny, emitted):
    def rows_emitted(*keys):
        chosen = [next(node for node in nodes if f"-{key}-" in node) for key in keys]
        emitted.clear()
        assert audit(tiny, "--device=cpu", *chosen).having("fail", "error") == set()
        return sum(emitted)

    words = audit(tiny, "--device=cpu", "--collect-only", "-q").out.split()
    nodes, keys = [word for word in words if "::" in word], ["swap", "native", "ops_off", "floor"]
    orders = (keys, keys[::-1], ["swap", "floor"], ["floor", "swap"], ["ops_off", "native", "swap"])
    # Ops-off and the swap test each add one pass over the ten rows to the native one.
    assert {rows_emitted(*order) for order in orders} == {rows_emitted("native") + 20}
