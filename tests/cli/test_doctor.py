"""The file that `cl33 doctor` asks users to send."""

import json

from tests.support import CHAT, checkpoint_of, cl33, rehash, rewrite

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
    assert "ValueError: …" in seen["checks"]["Claim 1"]
    config = seen["model"]["other"]["config"]
    assert (config["n_blocks"], config["hub_token"]) == ("2", "str")
