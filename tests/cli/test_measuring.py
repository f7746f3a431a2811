import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from cl33 import paths
from cl33.api import AuditError, open_bundle
from cl33.bundle.download import hub_file
from tests.support import CHAT, FROZEN, HELDOUT, audit, cl33, flip_a_bit

TEXT = "The café opened in 1920.\nIt served tea <|endoftext|> and naïve 🙂 cake.\n" * 3
PLAIN = "distilbert/distilgpt2"


def test_bottleneck_gives_the_audits_figures(tiny):
    found = cl33(
        "bottleneck", "--ckpt", tiny / "lm.pt", "--slice", tiny / "frozen.npy", "--grid", "--json"
    ).json
    subject = open_bundle(tiny).subject(slice="frozen")
    assert (found["tokens"], found["bypass"]) == (320, 0)
    assert found["ratio"] == subject.ratio("ops_off") == found["ops_off_ppl"] / found["native_ppl"]
    assert found["grid"] == {
        cut: subject.ratio(cut) for cut in ("scan_pinned", "scan_shuffled", "eta_off")
    }


def test_code_beside_a_checkpoint_needs_trust_with_or_without_a_manifest(foreign):
    bottleneck = ("bottleneck", "--ckpt", foreign / CHAT, "--slice", foreign / FROZEN, "--json")
    cl33(*bottleneck).assert_one_line("--trust-code")
    ratio = cl33(*bottleneck, "--trust-code").json["ratio"]
    (foreign / "SHA256SUMS").unlink()
    cl33(*bottleneck).assert_one_line("--trust-code")
    assert cl33(*bottleneck, "--trust-code").json["ratio"] == ratio
    found = cl33(
        "readout",
        "--ckpt",
        foreign / CHAT,
        "--heldout",
        foreign / HELDOUT,
        "--json",
        "--trust-code",
    ).json
    assert found["positions"] == 384 and np.mean([*found["per_source"].values()]) == pytest.approx(
        found["top1"]
    )


def test_mistakes_get_one_line(mine, tmp_path):
    ckpt = ("--ckpt", mine / "lm.pt")
    cl33("bottleneck", *ckpt, "--slice", tmp_path / "x.npy").assert_one_line(
        "x.npy", "no such file"
    )
    cl33("bottleneck", *ckpt, "--slice", mine / "ledger.toml").assert_one_line(
        "ledger.toml", "not a .npy"
    )
    cl33("bottleneck", "--ckpt", mine / "probe.pt", "--slice", mine / "frozen.npy").assert_one_line(
        "holds a Probe"
    )
    cl33(
        "bottleneck", "--ckpt", mine / "frozen.npy", "--slice", mine / "frozen.npy"
    ).assert_one_line("not a torch")
    cl33("readout", *ckpt).assert_one_line("--text", "--heldout")
    np.save(tmp_path / "big.npy", [[1, 70]])
    cl33("perplexity", "--model", mine / "lm.pt", "--slice", tmp_path / "big.npy").assert_one_line(
        "id 70"
    )
    cl33("perplexity", "--model", tmp_path, "--slice", tmp_path / "big.npy").assert_one_line(
        "cannot load"
    )
    flip_a_bit(mine / "lm.pt")
    cl33("bottleneck", *ckpt, "--slice", mine / "frozen.npy").assert_one_line("lm.pt", "hash")


def test_readout_shows_text_beside_its_decoding_with_misses_marked(tokenizer):
    text = "The people of the United States zyxquibble 🙂"
    shown, found = cl33("readout", "--text", text), cl33("readout", "--text", text, "--json").json
    assert found["positions"] == len(tokenizer.encode(text).ids) and 0 < found["top1"] < 1
    left, right = shown.out.splitlines()[1].split(" | ")
    assert left.startswith("The people of") and right.startswith("The people of")
    assert "[" in shown.out and "🙂" in shown.out
    cl33("readout", "--text", "").assert_one_line("0 tokens")
    cl33("readout", "--text", "a " * 2000).assert_one_line("takes 1 to 1,024")


@pytest.fixture(scope="module")
def plain():
    try:
        hub_file(PLAIN, "config.json")
    except AuditError as error:
        pytest.skip(f"needs the Hub: {error}")
    return AutoModelForCausalLM.from_pretrained(PLAIN).eval()


def test_perplexity_is_transformers_own_loss(plain, tokenizer, tmp_path):
    (tmp_path / "t.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    found = cl33("perplexity", "--model", PLAIN, "--text-file", tmp_path / "t.txt", "--json").json
    ids = torch.tensor([tokenizer.encode(TEXT).ids])
    with torch.no_grad():
        loss = plain(ids, labels=ids).loss.item()
    assert found["tokens"] == ids.numel() - 1 and found["ppl"] == pytest.approx(
        math.exp(loss), rel=2e-5
    )
    scored_bytes = len(TEXT.removeprefix("The").encode())
    assert found["bits_per_byte"] == pytest.approx(
        loss * found["tokens"] / math.log(2) / scored_bytes, rel=2e-5
    )


def test_an_empty_text_or_one_in_utf_16_gets_one_line(tokenizer, tmp_path):
    for text, encoding, cause in (("", "utf-8", "too short"), (TEXT, "utf-16", "not UTF-8")):
        (tmp_path / "t.txt").write_text(text, encoding)
        arguments = ("--model", paths.REFERENCE / "lm.pt", "--text-file", tmp_path / "t.txt")
        cl33("perplexity", *arguments).assert_one_line("t.txt", cause)


def test_the_slow_controls_run_on_request(plain, tiny, monkeypatch):
    from cl33.studies import probe_refit

    monkeypatch.setattr(
        probe_refit, "RECIPE", probe_refit.RECIPE.model_copy(update={"steps": 40, "hidden": 64})
    )
    selection = ("--studies", "-k", "distilgpt2 or refit or floor", "--device=cpu")
    assert len(audit(tiny, *selection).having("unmeasured")) == 4
    result = audit(tiny, *selection, "--slow-controls")
    assert result.code == 0 and len(result.having("reported")) == 4
    assert result.rows["refit-untrained"]["measured"] > 0.5
