"""The script is the ground truth: we measure through its calls, or else by the script itself."""

import os

import pytest
import torch

from cl33.api import AuditError
from tests.foreign.stand_ins import edited, scripts_figures, subjects
from tests.support import CHAT, PROBE, checkpoint_of

MODEL, SCRIPT, READOUT = "model_v2.py", "repro_bottleneck.py", "repro_reverse_readout.py"
LOSSES = (
    "    losses = [model(r[:, :-1], r[:, 1:], ops_off=ops_off)[1].item() for r in rows.split(1)]\n"
)
HEAD = "self.lm_head(self.assemble(Bs, Bq, Bk))"
LENIENT = (SCRIPT, ".items()})", ".items()}, strict=False)")


def loop(*lines):
    body = "".join(f"        {line}\n" for line in ("x, y = r[:, :-1], r[:, 1:]", *lines))
    start = "    import torch.nn.functional as F\n    losses = []\n    for r in rows.split(2):\n"
    return SCRIPT, LOSSES, start + body


HABITS = {
    "a keyword freezes a running statistic": [
        (MODEL, "ops_off=False):", "ops_off=False, update=True):\n        self.drift += update"),
        (MODEL, "self.cfg = cfg\n", "self.cfg, self.drift = cfg, 1.0\n"),
        (MODEL, HEAD, HEAD + " / self.drift"),
        (SCRIPT, "ops_off=ops_off)", "ops_off=ops_off, update=False)"),
    ],
    "forward is never called, the script has a temperature, and ops-off comes first": [
        loop(
            "Bs, Bq, Bk = model.emit_operators(x)",
            "B, T = x.shape",
            "Bs = torch.zeros(B, T, 2, 15) if ops_off else Bs",
            "logits = model.lm_head(model.assemble(Bs, Bq, Bk).view(B, T, -1)) / 1.1",
            "losses.append(F.cross_entropy(logits.view(B * T, -1), y.flatten()).item())",
        ),
        (SCRIPT, "native, off = perplexity(model, rows, False), p", "off, native = p"),
        (SCRIPT, "rows, True)", "rows, True), perplexity(model, rows, False)"),
    ],
    "a memory is reset before each batch": [
        (MODEL, "    def scan(", "    def reset(self):\n        self.seen = 0\n\n    def scan("),
        (
            MODEL,
            "        loss = None",
            "        self.seen += 1\n        logits = logits / self.seen\n        loss = None",
        ),
        loop("model.reset()", "losses.append(model(x, y, ops_off)[1].item())"),
    ],
    "the head runs in chunks, with a padding logit of minus infinity": [
        (
            SCRIPT,
            "@torch.no_grad()",
            "def nats(model, x, y, off):\n"
            "    Bs, Bq, Bk = model.emit_operators(x)\n"
            "    total = 0\n"
            "    features = model.assemble(Bs * (not off), Bq, Bk)\n"
            "    for h, t in zip(features.split(20, 1), y.split(20, 1)):\n"
            "        logits = model.lm_head(h)\n"
            "        logits[..., -1] = -torch.inf\n"
            "        total -= logits.log_softmax(-1).gather(-1, t[..., None]).sum().item()\n"
            "    return total / y.numel()\n\n\n@torch.no_grad()",
        ),
        loop("losses.append(nats(model, x, y, ops_off))"),
    ],
    "the model is given its weights without load_state_dict": [
        (SCRIPT, "model.load_state_dict(", "state = ("),
        (
            SCRIPT,
            '    print(f"loaded',
            '    [v.copy_(state[k]) for k, v in model.state_dict().items()]\n    print(f"loaded',
        ),
    ],
    "it passes a mask, and prints a table": [
        (MODEL, "ops_off=False):", "ops_off=False, mask=None):\n        idx = idx * mask"),
        (SCRIPT, "ops_off=ops_off)", "ops_off=ops_off, mask=torch.ones(1, r.size(1) - 1).long())"),
        (SCRIPT, "native PPL  : {native:,.6f}\\nops-off PPL : ", "native ops-off\\n{native:.6f} "),
    ],
    "it takes only rows of the stored length, and exits 1": [
        (SCRIPT, "    native, off =", "    assert rows.shape[1] == 33\n    native, off ="),
        (SCRIPT, "\n    main()", "\n    main()\n    raise SystemExit(1)"),
    ],
}


@pytest.mark.parametrize("habit", HABITS)
def test_our_figures_are_the_scripts_however_it_calls_the_model(foreign, habit):
    subject = edited(foreign, *HABITS[habit])[0]
    theirs = scripts_figures(subject)
    assert subject.score().perplexity == pytest.approx(theirs["native_ppl"], rel=1e-5)
    assert subject.score("ops_off").perplexity == pytest.approx(theirs["ops_off_ppl"], rel=1e-5)
    assert subject.bypass() == 0


def test_what_a_lenient_load_skips_is_listed_unless_it_reaches_the_logits(foreign):
    extras = (
        'self.register_buffer("ema", torch.ones(()))\n        self.idle = nn.Linear(2, 2, False)'
    )
    with checkpoint_of(foreign / CHAT) as saved:
        saved["model_state"]["_orig_mod.usage"] = torch.ones(3)
    subject = edited(
        foreign, LENIENT, (MODEL, "self.cfg = cfg", f"self.cfg = cfg\n        {extras}")
    )[0]
    assert subject.model and all(
        part in subject.weights.evidence[0]
        for part in ("surplus keys: usage", "missing keys: idle.weight, ema")
    )
    with checkpoint_of(foreign / CHAT) as saved:
        del saved["model_state"]["_orig_mod.s0"]
    with pytest.raises(AuditError, match="not finite; the checkpoint has no s0"):
        edited(foreign)[0].score()


def test_the_probe_is_the_scripts_own_and_needs_no_links(foreign, monkeypatch):
    def refuse(*_):
        raise OSError(1, "A required privilege is not held by the client")

    monkeypatch.setattr(os, "symlink", refuse)
    monkeypatch.setattr(os, "link", refuse)
    with checkpoint_of(foreign / PROBE) as saved:
        saved["mean"] = torch.linspace(-0.1, 0.1, 90)
    heldout = edited(
        foreign,
        (
            READOUT,
            "self.fc2(F.gelu(self.fc1(x)))",
            "9 * self.fc2(self.drop(self.fc1(x)).relu()).tanh()",
        ),
        (
            READOUT,
            "    def forward(self, x):\n",
            "    def forward(self, x):\n        x = F.layer_norm(x - self.mean, (90,)) / 4\n",
        ),
        (
            READOUT,
            "    ids, src_id =",
            '    probe.mean, probe.drop = pk["mean"], nn.Dropout().eval()\n    ids, src_id =',
        ),
    )[1]
    theirs = scripts_figures(heldout)
    assert heldout.decode().ce_bits == pytest.approx(theirs["ce_bits"], abs=1e-5)
    assert heldout.probe.read(torch.zeros(3, 90)).shape == (3, 64)


def test_an_edited_pass_runs_the_emitter_once(release):
    subject, runs = subjects(release("research"))[0], []
    subject.weights.binding.module.ln_f.register_forward_hook(lambda *_: runs.append(1))
    subject.model.forward(subject.ids[:2, :-1].long(), lambda record: record)
    assert len(runs) == 1
