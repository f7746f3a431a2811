import pytest
import torch

from cl33 import paths
from cl33.api import Unsupported, experiments, open_bundle
from cl33.oplm import readout
from cl33.oplm.readout import Readout
from cl33.oplm.record import Record
from cl33.studies.lens import DISTANCES, Lens
from tests.support import audit, cl33, markov_rows, rehash, rewrite, tiny_model

NAVIGATION = paths.REFERENCE.with_name("navigation")


def shares(subject, names):
    return [experiments.lens_share(subject, name) for name in names]


@torch.no_grad()
def test_the_gradient_is_that_of_finite_differences():
    model, ids = tiny_model(0, 5), torch.from_numpy(markov_rows(1, 9, 0))
    gradient = Lens(model, ids).gradient(torch.tensor([6]))
    record = torch.stack(list(model.emit(ids[:, :-1])), 2)
    assert not gradient[0, 7].any()
    for place in ((6, 0, 1, 3), (2, 0, 0, 9), (6, 1, 0, 0), (3, 2, 1, 14)):
        step = torch.zeros_like(record)
        step[(0, *place)] = 0.05 * record[(0, slice(None), *place[1:])].std(correction=0)
        up, down = (
            model.head(model.read(Record(*(record + one).unbind(2)))).log_softmax(-1)[
                0, 6, ids[0, 7]
            ]
            for one in (step, -step)
        )
        assert gradient[(0, *place)].item() == pytest.approx(
            (up - down).item() / 0.1, rel=0.02, abs=2e-5
        )


def test_it_shows_long_reach_on_the_navigation_model_and_none_without_scan_and_attention(
    monkeypatch,
):
    def bands():
        return shares(open_bundle(NAVIGATION).subject(slice="frozen"), list(DISTANCES)[:4])

    own, *earlier = bands()
    assert own + sum(earlier) == pytest.approx(1) and own < 0.3 and earlier[1] + earlier[2] > 0.6
    states, attend = Readout.states, readout._attention
    monkeypatch.setattr(Readout, "states", lambda self, Bs, *rest: states(self, 0 * Bs, *rest))
    monkeypatch.setattr(readout, "_attention", lambda *given: 0 * attend(*given))
    assert bands() == [1, 0, 0, 0]


def test_foreign_code_is_measured_unless_it_cuts_the_gradient(foreign):
    def streams():
        rehash(foreign)
        return shares(open_bundle(foreign, trust_code=True).subject(slice="frozen"), Record._fields)

    assert sum(found := streams()) == pytest.approx(1) and min(found) > 0
    features = "self.assemble(Bs, Bq, Bk)"
    rewrite(foreign / "model_v2.py", f"({features})", f"(((h := {features}) + h.detach()) / 2)")
    with pytest.raises(Unsupported, match="finite differences"):
        streams()
    rewrite(foreign / "model_v2.py", "+ h.detach()) / 2", "+ h).detach() / 2")
    with pytest.raises(Unsupported, match="cuts the gradient"):
        streams()


def test_a_batch_that_does_not_fit_is_halved(tiny, monkeypatch):
    truth = shares(open_bundle(tiny).subject(slice="frozen"), Record._fields)
    forward = Readout.forward

    def cramped(readout, record, *others):
        if len(record.Bs) > 3 and record.Bs.requires_grad:
            raise torch.OutOfMemoryError
        return forward(readout, record, *others)

    monkeypatch.setattr(Readout, "forward", cramped)
    halved = shares(open_bundle(tiny).subject(slice="frozen"), Record._fields)
    assert halved == pytest.approx(truth, rel=1e-4)


def test_its_results_are_reported_with_intervals_and_plotted(tiny, tmp_path):
    result = audit(
        tiny,
        "--device=cpu",
        "--studies",
        "-k",
        "lens or floor",
        f"--claims-html={tmp_path / 'p.html'}",
    )
    lens = {key: row for key, row in result.rows.items() if row["claim"].startswith("lens.")}
    assert lens.pop("lens-distance-64_up")["verdict"] == "unmeasured" and len(lens) == 7
    assert all(
        row["verdict"] == "reported" and row["interval"] and not row["core"]
        for row in lens.values()
    )
    assert "The lens, by tokens back" in (tmp_path / "p.html").read_text("utf-8")


def test_the_command_shows_each_token(tokenizer):
    tokens = cl33("lens", "--text", "The President said that", "--json").json["tokens"]
    assert [(one["text"], one["next"]) for one in tokens][-1] == (" said", " that")
    assert [len(one["positions"]) for one in tokens] == [1, 2, 3]
    assert all(one["Bs"] + one["Bq"] + one["Bk"] == pytest.approx(1) for one in tokens)
    assert "\x1b" not in cl33("lens", "--text", "a \x1b[2J b").out
    cl33("lens", "--text", "Hi").assert_one_line("at least 3")
