"""Cuts that users write, and cuts of a named module."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from cl33.api import AuditError, Bundle, Settings, cut, open_bundle
from cl33.bundle.download import hub_file
from cl33.measure.scoring import Scorer
from cl33.models.designs import OperatorLM
from cl33.oplm.record import Record
from tests.support import ROOT, audit, cl33, ledger_of, through_its_parts

EXAMPLE = ROOT / "examples" / "distilgpt2"


def zero_bs(record):
    return record._replace(Bs=0 * record.Bs)


@pytest.fixture
def subject(tiny):
    return open_bundle(tiny).subject(slice="frozen")


def test_a_function_is_a_cut_wherever_a_name_is(tiny, subject, frozen_release):
    foreign = open_bundle(frozen_release, trust_code=True).subject(slice="frozen")
    for one in (subject, foreign):
        assert one.ratio(zero_bs) == pytest.approx(one.ratio("ops_off"), rel=1e-5)
    heldout = open_bundle(tiny).subject(slice="heldout")
    assert heldout.decode(zero_bs).top1 == heldout.decode("ops_off").top1 < heldout.decode().top1


def test_a_function_that_reads_a_variable_or_is_defined_again_is_measured_again(subject):
    def scaled(record):
        record.Bs.mul_(factor)
        return record

    for factor in (0.5, 0.25):
        cut("mine")(scaled)
        assert subject.ratio(scaled) == subject.ratio("mine") == subject.ratio(f"Bs_times_{factor}")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda record: record, "changes nothing"),
        (lambda record: record._replace(Bs=record.Bs[:, :, :1]), "changes the shape of Bs"),
        (lambda record: record.Bs, "returned a Tensor"),
        (lambda record: None, "returned a NoneType"),
        ("zero:readout.towr", "nearest are readout.tower"),
        ("zero:emitter.backbone.layers", "changes nothing"),
        ("nameless", "add the file that registers it"),
    ],
)
def test_a_cut_that_is_none_gives_no_figure(subject, edit, cause):
    with pytest.raises(AuditError, match=cause):
        subject.ratio(edit)


@pytest.mark.parametrize("edit", ["zero", "mean"])
def test_a_modules_cut_replaces_every_tensor_that_it_returns(subject, edit):
    mean = Record(*(one.mean((0, 1)) for one in subject.model.emit(subject.ids[:, :-1].long())))

    def by_hand(record):
        return [0 * own + (edit == "mean") * one for own, one in zip(record, mean, strict=True)]

    assert subject.ratio(f"{edit}:emitter") == pytest.approx(subject.ratio(by_hand), rel=1e-5)


def test_a_cut_of_what_the_model_never_uses_is_no_ratio_of_one(subject, monkeypatch):
    read = OperatorLM.read
    subject.model.spare = torch.nn.Identity()

    def ignoring(lm, record, cut=None):
        lm.spare(record.Bs)
        return read(lm, record._replace(Bq=record.Bk), cut)

    through_its_parts(monkeypatch)
    monkeypatch.setattr(OperatorLM, "read", ignoring)
    for edit in ("zero:spare", "mean:spare", lambda record: record._replace(Bq=0 * record.Bq)):
        with pytest.raises(AuditError, match="changes nothing in the loss"):
            subject.ratio(edit)


def test_an_output_that_cannot_be_replaced_whole_is_refused(subject):
    subject.model.emitter.register_forward_hook(lambda *call: Record(*call[2][:2], object()))
    with pytest.raises(AuditError, match="cannot cut the object"):
        Scorer(subject.model, subject.ids, subject.device, subject.model).logits(
            "zero:emitter", subject.batch([0])[:, :4]
        )


def test_a_built_in_name_is_not_taken():
    for name in ("ops_off", "Bs_times_2", "swap", zero_bs):
        with pytest.raises(AuditError):
            cut(name)


def test_a_registered_cut_resumes_until_what_it_does_changes(tiny, tmp_path):
    def run(factor):
        cut("dose")(lambda record: record._replace(Bs=factor * record.Bs))
        subject = Bundle.open(tiny, None, Settings(resume=tmp_path)).subject(slice="frozen")
        return subject.score("dose").perplexity, "dose" in str(subject.passes.resumed)

    first, again, other = run(0.5), run(0.5), run(0.1)
    assert again == (first[0], True) and not first[1] and not other[1] and other[0] > first[0]


def test_a_registered_cut_is_gated(mine, tmp_path):
    source = "from cl33.api import cut\ncut('gated')(lambda r: r._replace(Bs={} * r.Bs))"
    with ledger_of(mine) as ledger:
        ledger["rows"]["gated"] = {**ledger["rows"]["cut"], "of": "gated"}
    baseline, outcomes = tmp_path / "baseline.json", []
    for place, factor in enumerate((0.5, 0.5, 0.4)):
        (path := tmp_path / f"gated_cuts_{place}.py").write_text(source.format(factor))
        option = "--baseline" if place else "--claims-json"
        outcomes.append(audit(mine, path, "--studies", "-k", "gated", f"{option}={baseline}").code)
    assert outcomes == [0, 0, 1]


def test_an_ablation_table_is_not_settled_on_a_model_that_sees_later_tokens(mine, monkeypatch):
    with ledger_of(mine) as ledger:
        entry = {"checkpoint": "lm", "slice": "frozen"}
        ledger["rows"] = {
            "causal": {**entry, "claim": "integrity.causal", "at_most": 1e-4},
            "tower": {
                **entry,
                "claim": "ablation.ratio",
                "of": "zero:readout.tower",
                "at_least": 2,
            },
        }

    def verdict():
        return audit(mine, "--device=cpu").report["summary"][-1]["verdict"]

    def peeking(lm, ids):  # It leaks at one late position, which the quick check does not reach.
        ids = ids.clone()
        ids[:, 20:21] = ids[:, -1:]
        return emit(lm, ids)

    emit = OperatorLM.emit
    assert verdict() == "holds"
    through_its_parts(monkeypatch)
    monkeypatch.setattr(OperatorLM, "emit", peeking)
    assert verdict() == "not settled"


@pytest.fixture(scope="module")
def example():
    try:
        hub_file("distilbert/distilgpt2", "config.json")
    except AuditError as error:
        pytest.skip(f"needs the Hub: {error}")
    return audit(EXAMPLE, "--device=cpu", "-k", "not causal")


@torch.no_grad()
def test_the_example_ledgers_figures_are_those_of_plain_hooks(example):
    network = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    ids, layers = torch.from_numpy(np.load(EXAMPLE / "frozen.npy")).long(), network.transformer.h

    def perplexity(module, hook):
        with module.register_forward_hook(hook):
            logits = network(ids[:, :-1]).logits.flatten(0, 1)
        return F.cross_entropy(logits, ids[:, 1:].flatten()).exp().item()

    intact = perplexity(layers[0], lambda *_: None)
    zeroed = perplexity(layers[0].mlp, lambda _, __, out: 0 * out)
    averaged = perplexity(
        layers[5].attn, lambda _, __, out: (0 * out[0] + out[0].mean((0, 1)), None)
    )
    truth = [intact, zeroed / intact, averaged / intact]
    keys = ("intact", "first-mlp-zeroed", "last-attention-averaged")
    assert [example.rows[key]["measured"] for key in keys] == pytest.approx(truth, rel=1e-4)
    assert example.code == 0 and all(example.rows[key]["interval"] for key in keys)
    assert "distilbert/distilgpt2/model.safetensors" in example.report["bundle"]["files"]


def test_a_plain_model_has_no_record_and_must_match_its_pins(example, tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "plain")
    with ledger_of(folder) as ledger:
        entry, pins = {"checkpoint": "lm", "slice": "frozen"}, dict(ledger["checkpoints"]["lm"])
        ledger["rows"] = {
            "floor": {**entry, "claim": "bottleneck.floor", "at_least": 1.5},
            "swap": {**entry, "claim": "bottleneck.no_bypass", "at_most": 1e-4},
            "top1": {**entry, "claim": "transcript.floor", "at_least": 0.1},
            "tape": {**entry, "claim": "tape.longest", "of": "fp32"},
            "size": {
                "claim": "integrity.checkpoint",
                "checkpoint": "lm",
                "of": "vocabulary",
                "printed": "50257",
            },
        }
    result = audit(folder, "--device=cpu", "--studies")
    assert result.having("unmeasured") == {"floor", "swap", "top1", "tape"}
    assert {one["verdict"] for one in result.report["summary"]} == {"unmeasured"}
    for change, cause in (({"sha256": "0" * 64}, "do not match"), ({"revision": "main"}, "freeze")):
        with ledger_of(folder) as ledger:
            ledger["checkpoints"]["lm"] = pins | change
        row = audit(folder, "-k", "size").rows["size"]
        assert row["verdict"] == "error" and cause in row["detail"]
    assert f"at {pins['revision']}" in cl33("freeze", folder).out


def test_a_plain_models_report_has_only_what_its_ledger_claims(example):
    summary = example.out.rpartition("= claims =")[2]
    assert "Ablation" in summary and "2290a62" in summary
    assert not any(word in summary for word in ("Claim 1", "Claim 2", "paper's", "unpinned"))


@torch.no_grad()
def test_the_docs_metric_on_all_of_a_text_for_a_hub_model(example, tmp_path):
    (folder := tmp_path / "plain").mkdir()
    ledger = (EXAMPLE / "ledger.toml").read_text().partition("[rows.first-mlp")[0]
    (folder / "ledger.toml").write_text(ledger)
    words = np.random.default_rng(0).choice([" the", " cat", " sat"], 32 * 9 + 1)
    (tmp_path / "text.txt").write_text("".join(words))
    done = cl33("freeze", folder, "--heldout-text", tmp_path / "text.txt", "--context", 32)
    assert done.code == 0 and "288 of 290 tokens" in done.out
    assert np.load(folder / "frozen.npy").shape == (9, 33)

    section = (ROOT / "docs/own-claims.md").read_text("utf-8").partition("## A metric")[2]
    (tmp_path / "test_late.py").write_text(section.split("```")[1].removeprefix("python"))
    row = audit(folder, tmp_path / "test_late.py", "-k", "late_loss").rows["mine.late_loss"]
    ids = torch.from_numpy(np.load(folder / "frozen.npy")).long()[:2]
    labels = ids.where(torch.arange(33) > 16, -100)
    network = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    assert row["verdict"] == "pass"
    assert row["measured"] == pytest.approx(network(ids, labels=labels).loss.item(), 1e-4)
