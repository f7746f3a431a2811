"""An exact figure fails only with two witnesses, and a failed binding still says what it can."""

import json
from pathlib import Path

import pytest

from cl33.runtime.subject import Subject
from tests.support import CHAT, audit, checkpoint_of, cl33, ledger_of, rehash, rewrite

SCRIPT = "repro_bottleneck.py"
NATIVE = ("--trust-code", "-k", "test_native_perplexity")


def test_a_wrong_card_fails_with_both_witnesses_named(release):
    """The published figures are truly wrong for a stand-in."""
    selected = "test_native_perplexity or total-ce_bits or author-native"
    result = audit(release("research"), "--trust-code", "-m", "core", "-k", selected)
    native, bits = result.rows["chat-frozen-native"], result.rows["total-ce_bits"]
    assert result.code == 1 and native["verdict"] == bits["verdict"] == "fail"
    assert "two witnesses agree: cl33" in native["detail"] and SCRIPT in native["detail"]
    assert "% off" in native["detail"] and "names no precision" in native["detail"]
    assert "two witnesses" in bits["detail"] and "repro_reverse_readout.py" in bits["detail"]
    assert result.rows["author-native_ppl"]["measured"] == pytest.approx(native["measured"])
    assert result.err.index("will measure Claim 1, Claim 2") < result.err.index("second witness")


def test_a_miss_that_the_script_does_not_share_is_our_error(foreign, monkeypatch):
    honest = Subject.score
    monkeypatch.setattr(Subject, "score", lambda subject, cut="": honest(subject, "ops_off"))
    native = audit(foreign, *NATIVE).rows["native"]
    assert native["verdict"] == "error"
    assert "the fault is ours" in native["detail"] and "cl33 doctor" in native["detail"]


def test_with_no_script_a_miss_stands_on_our_figure_alone(foreign):
    (foreign / SCRIPT).unlink()
    rehash(foreign)
    with ledger_of(foreign) as ledger:
        ledger["rows"]["native"]["printed"] = "2.0"
    native = audit(foreign, *NATIVE).rows["native"]
    assert native["verdict"] == "fail" and "on our figure alone" in native["detail"]


@pytest.fixture
def unbindable(foreign):
    """Its script's ops-off is not the paper's, and it prints nothing that could be read."""
    rewrite(foreign / "model_v2.py", "Bs = torch.zeros_like(Bs)", "Bs = 0 * Bs + 0.1")
    rewrite(foreign / SCRIPT, "    print(\n", "    str(\n")
    with checkpoint_of(foreign / CHAT) as saved:
        saved["config"] |= {"data": str(Path.home() / "shards"), "run": "/home/author/run"}
    rehash(foreign)
    return foreign


def test_the_core_audit_gives_the_authors_figures_when_binding_fails(unbindable):
    selected = "test_ops_off_raises or author-ratio"
    result = audit(unbindable, "--trust-code", "--ledger=published", "-m", "core", "-k", selected)
    floor, author = result.rows["chat-frozen"], result.rows["author-ratio"]
    assert floor["verdict"] == "error" and "docs/adapters.md" in floor["detail"]
    assert author["kind"] == "witness" and author["measured"] > 1
    assert "will NOT measure Claim 1: cannot bind" in result.err


def test_the_doctor_writes_what_it_saw_and_an_adapter_that_works(unbindable, tmp_path):
    out = tmp_path / "doctor.json"
    result = cl33("doctor", f"--bundle={unbindable}", "--trust-code", f"--out={out}")
    text = out.read_text("utf-8")
    seen = json.loads(text)["checkpoints"][CHAT]
    assert result.code == 1 and "will NOT measure Claim 1, Claim 2, scan_pinned" in result.out
    assert seen["search"]["calls"] == ["OpLMv2(ids, targets, ops_off=False)"]
    assert len(seen["search"]["candidates"]) >= 3 and "ops-off" in seen["checks"]["Claim 1"]
    assert seen["model"]["tensors"]["s0"] == "torch.float32 (2, 6)"
    assert not any(name in text for name in (str(Path.home()), "/author", str(tmp_path)))
    drafted = audit(unbindable, *NATIVE, f"--adapter={tmp_path / 'doctor-adapter.py'}")
    assert drafted.rows["native"]["verdict"] == "pass"


def test_the_doctor_passes_a_sound_bundle_and_overwrites_none_of_it(mine, tmp_path):
    result = cl33("doctor", f"--bundle={mine}", f"--out={tmp_path / 'doctor.json'}")
    assert result.code == 0 and "will measure Claim 1, Claim 2, scan_pinned" in result.out
    assert not list(tmp_path.glob("*.py"))
    cl33("doctor", f"--bundle={mine}", f"--out={mine / 'lm.pt'}").assert_one_line("a bundle")
