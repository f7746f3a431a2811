"""Faults are drawn at random and planted in a tiny model: the right claim must catch each one."""

import shutil
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from cl33.api import open_bundle
from cl33.audit.cases import make_cases
from cl33.errors import AuditError
from cl33.models.designs import OperatorLM
from cl33.oplm.modeling_cl33 import Emitter
from tests.report.stored import judged
from tests.support import rehash, rewrite

# The verdicts of the swap test and of the causality test.
CAUGHT_AS = {
    "none": ("pass", "pass"),
    "bypass": ("fail", "pass"),
    "leak": ("pass", "fail"),
    "state": ("error", "error"),
    "neighbour": ("error", "error"),
}


@dataclass
class Fault:
    """It acts where its trigger holds: everywhere, or on one token, position, row or cell."""

    kind: str
    trigger: str = "always"
    row: int = 0
    position: int = 0
    ahead: int = 1
    size: float = 1.0
    text: torch.Tensor | None = None
    calls: int = 0

    def where(self, ids):
        """A row is known by its tokens so far, so that the trigger itself is causal."""
        row = self.text[self.row % len(self.text), : ids.shape[1]]
        position = self.position % (self.text.shape[1] - self.ahead)
        at_position = (torch.arange(ids.shape[1]) == position).expand_as(ids)
        in_row = (ids == row).cumprod(1).bool()
        masks = {"always": ids >= 0, "token": ids == row[position], "position": at_position}
        return (masks | {"row": in_row, "cell": in_row & at_position})[self.trigger][..., None]

    def logits(self, logits, ids):
        self.calls += 1
        if self.kind == "bypass":
            return logits + self.size * self.where(ids) * F.one_hot(ids, logits.shape[-1])
        if self.kind == "state":
            return logits + self.size * self.where(ids) * self.calls
        return logits

    def stream(self, stream, ids):
        if self.kind == "leak":
            seen = F.pad(ids[:, self.ahead :], (0, self.ahead))
        elif self.kind == "neighbour":
            seen = 10 * ids.roll(self.ahead, 0)
        else:
            return stream
        # The sine bounds the shift, so that the exponential of the stream stays finite.
        return stream + (0.01 * self.size * self.where(ids) * seen[..., None]).sin()[..., None]


FAULTS = st.builds(
    Fault,
    kind=st.sampled_from(["bypass", "leak", "state", "neighbour"]),
    trigger=st.sampled_from(["cell", "row", "position", "token", "always"]),
    row=st.integers(0, 9),
    position=st.integers(0, 31),
    ahead=st.integers(1, 3),
    size=st.sampled_from([0.02, 0.3, 5.0]),
)


@pytest.fixture(scope="module", params=["ours", "foreign"])
def planted(request, tmp_path_factory, each_split_on_every_row):
    """A bundle whose model consults `torch.fault`, which a test then sets."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "fault", Fault("none"), raising=False)
        if request.param == "ours":
            folder = request.getfixturevalue("tiny")
            forward, emit = OperatorLM.forward, Emitter.forward

            def emitted(emitter, ids, *_):
                record = emit(emitter, ids)
                return record._replace(Bs=torch.fault.stream(record.Bs, ids))

            patch.setattr(Emitter, "forward", emitted)
            patch.setattr(
                OperatorLM,
                "forward",
                lambda lm, ids, edit=None: torch.fault.logits(forward(lm, ids, edit), ids),
            )
        else:
            folder = tmp_path_factory.mktemp("planted") / "foreign"
            shutil.copytree(request.getfixturevalue("frozen_release"), folder)
            head, hidden = "self.lm_head(self.assemble(Bs, Bq, Bk))", "x = self.ln_f(x)"
            rewrite(folder / "model_v2.py", head, f"torch.fault.logits({head}, idx)")
            # This one acts on one feature, so that it is not lost in the sum over all of them.
            first = "torch.fault.stream(x[..., :1, None], idx)[..., 0]"
            faulty = f"{hidden}; x = x + 30 * F.pad({first} - x[..., :1], (0, x.shape[-1] - 1))"
            rewrite(folder / "model_v2.py", hidden, faulty)
            rehash(folder)
        bundle = open_bundle(folder, trust_code=True)
        assert bundle.subject().model.vocab_size  # It is bound while it is still sound.
        yield bundle


@settings(max_examples=8, phases=[Phase.explicit, Phase.generate])
@example(fault=Fault("none"))
@example(fault=Fault("bypass", "cell", row=7, position=29, size=0.02))
@example(fault=Fault("leak", "cell", row=6, position=11, size=0.3))
@example(fault=Fault("neighbour", ahead=2, size=5.0))
@given(fault=FAULTS)
def test_the_right_claim_catches_a_drawn_fault_and_no_other_is_accused(planted, fault):
    subject = planted.subject(slice="frozen")
    fault.text, torch.fault = subject.ids[:, :-1].long(), fault
    cases = {case.key: case for case in make_cases(planted, ["cpu"])}

    def verdict(key, measure):
        try:
            return judged(cases[key], measure()).verdict
        except AuditError as error:
            return judged(cases[key], error).verdict

    subject.passes.results.clear()  # Every drawn fault is planted in this one subject.
    found = verdict("swap", subject.bypass), verdict("causal", subject.future_leak)
    assert found == CAUGHT_AS[fault.kind]
