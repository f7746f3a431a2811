"""The file that `cl33 doctor` asks users to send."""

import json
from pathlib import Path

from cl33.foreign.search import binder
from tests.support import CHAT, audit, checkpoint_of, cl33, rehash, rewrite

SECRETS = ["hf_" + "MadeUp" * 6, "https://ada:made-up@tracker.example", "pin4711", "in-a-list"]


def test_it_holds_numbers_and_shapes_but_none_of_the_checkpoints_strings(foreign, tmp_path):
    token, address, short, listed = SECRETS
    with checkpoint_of(foreign / CHAT) as saved:
        saved["config"] |= {"hub_token": token, "pin": short}
        saved["runs"] = {address: 1, token: 2, "all": [{"name": listed, "loss": 0.5}]}
    # The model's own error quotes a setting.
    build = "        return cls(**"
    rewrite(foreign / "model_v2.py", build, "        raise ValueError(d['hub_token'])\n" + build)
    rehash(foreign)
    out = tmp_path / "doctor.json"
    assert cl33("doctor", f"--bundle={foreign}", "--trust-code", f"--out={out}").code == 1
    text = out.read_text("utf-8")
    assert not [secret for secret in SECRETS if secret in text]
    (seen,) = json.loads(text)["checkpoints"].values()
    assert "ValueError: …" in seen["checks"]["the swap test"]
    config = seen["model"]["other"]["config"]
    assert (config["n_blocks"], config["hub_token"]) == ("2", "str")


def test_the_doctor_writes_what_it_saw_and_an_adapter_that_works(foreign, tmp_path, monkeypatch):
    with checkpoint_of(foreign / CHAT) as saved:
        saved["config"] |= {"data": str(Path.home() / "shards"), "run": "/home/author/run"}
    rehash(foreign)
    monkeypatch.setattr(binder, "find_readout", lambda *_: 1 / 0)
    out = tmp_path / "doctor.json"
    result = cl33("doctor", f"--bundle={foreign}", "--trust-code", f"--out={out}")
    text = out.read_text("utf-8")
    seen = json.loads(text)["checkpoints"][CHAT]
    assert result.code == 1 and "will NOT measure the swap test, what the probe" in result.out
    assert "will measure Claim 1's figures and causality" in result.out
    assert seen["search"]["calls"] == ["OpLMv2(ids, targets, ops_off=False)"]
    assert (
        "emit_operators" in seen["search"]["record"] and "Zero" in seen["checks"]["the swap test"]
    )
    assert seen["model"]["tensors"]["s0"] == "torch.float32 (2, 6)"
    assert not any(name in text for name in (str(Path.home()), "/author", str(tmp_path)))
    drafted = audit(
        foreign, "--trust-code", "-k", "swap", f"--adapter={tmp_path / 'doctor-adapter.py'}"
    )
    assert drafted.rows["swap"]["verdict"] == "pass"


def test_the_doctor_passes_a_sound_bundle_and_overwrites_none_of_it(mine, tmp_path):
    result = cl33("doctor", f"--bundle={mine}", f"--out={tmp_path / 'doctor.json'}")
    assert result.code == 0 and "will measure Claim 1, Claim 2, scan_pinned" in result.out
    assert not list(tmp_path.glob("*.py"))
    cl33("doctor", f"--bundle={mine}", f"--out={mine / 'lm.pt'}").assert_one_line("a bundle")
