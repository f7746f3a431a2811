"""`cl33 perplexity` on models and tokenizers that are not ours."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from cl33.bundle.checkpoints import save_checkpoint
from cl33.models.designs import OperatorLM
from cl33.text.tokenizer import named_tokenizer, separator
from tests.families import FAMILIES, PROSE, SIZES, VOCABULARY, llama, save, tokenizer_of
from tests.support import TINY, cl33, flip_a_bit, rehash

SHORT = "the ሰላ  ﬁ work."
ARCHITECTURES = {
    "mpt": {
        "vocab_size": VOCABULARY,
        "d_model": 16,
        "n_heads": 2,
        "n_layers": 1,
        "max_seq_len": 24,
    },
    "roberta": SIZES | {"is_decoder": True},
    "electra": SIZES | {"is_decoder": True, "embedding_size": 8},
    "gemma2": SIZES | {"head_dim": 8, "num_key_value_heads": 1, "final_logit_softcapping": 2.0},
}


def build(architecture, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture
def perplexity(tmp_path):
    def run(model, text=PROSE * 3, *options):
        (tmp_path / "t.txt").write_text(text, "utf-8")
        source = ("--text-file", tmp_path / "t.txt")
        return cl33("perplexity", "--model", model, *source, "--json", *options)

    return run


@torch.no_grad()
def mean_loss(network, rows):
    ids = torch.tensor(rows)
    logits = network(input_ids=ids[:, :-1]).logits
    return float(torch.nn.functional.cross_entropy(logits.mT, ids[:, 1:]))


@pytest.mark.parametrize("family", FAMILIES)
def test_it_scores_the_tokenizers_own_ids_over_the_texts_own_bytes(perplexity, tmp_path, family):
    network = llama()
    found = perplexity(save(tmp_path / "m", network, family), SHORT).json
    encoding = tokenizer_of(family).encode(SHORT)
    loss, given = mean_loss(network, [encoding.ids]), SHORT[: encoding.offsets[0][1]]
    assert found["ppl"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert found["tokens"] == len(encoding.ids) - 1
    assert ("start token" in found["protocol"]) == family.startswith("llama")
    scored_bytes = found["tokens"] * loss / math.log(2) / found["bits_per_byte"]
    given = "" if encoding.tokens[0] == "▁" else given  # That space is not in the text.
    assert scored_bytes == pytest.approx(len(SHORT.removeprefix(given).encode()), rel=1e-5)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_other_heads_and_position_tables_give_transformers_loss(perplexity, tmp_path, architecture):
    network = build(architecture, **ARCHITECTURES[architecture])
    found = perplexity(save(tmp_path / "m", network, "gpt2")).json
    ids, window = (
        tokenizer_of("gpt2").encode(PROSE * 3).ids,
        22 if architecture == "roberta" else 24,
    )
    rows = [ids[start : start + window + 1] for start in range(0, len(ids) - window, window)]
    assert found["tokens"] == window * len(rows) > window
    assert found["ppl"] == pytest.approx(math.exp(mean_loss(network, rows)), rel=1e-5)


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_a_masked_lm_gets_no_perplexity(perplexity, tmp_path, architecture):
    model = save(tmp_path / "m", build(architecture, **SIZES), "wordpiece")
    perplexity(model).assert_one_line("not a causal LM")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_hidden_layers": 10**6}, "1,000,000 layers"),
        ({"intermediate_size": 10**9}, "parameters, and its files hold"),
        ({"intermediate_size": 32}, "its config asks for [16, 32]"),
        ({"num_hidden_layers": 3}, "it has no model.layers.2"),
        ({"num_hidden_layers": 1}, "holds model.layers.1."),
        ({"is_encoder_decoder": True}, "encoder with a decoder"),
    ],
)
def test_a_config_that_does_not_fit_its_tensors_gets_one_line(perplexity, tmp_path, change, cause):
    path = Path(save(tmp_path / "m", llama(), "gpt2"), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    perplexity(path.parent).assert_one_line(cause)


@pytest.mark.parametrize(
    ("key", "declared", "is_harmless"),
    [
        ("model.layers.0.self_attn.q_proj.bias", {}, False),
        ("model.layers.0.mlp.up_proj.weight_scale", {}, False),
        ("model.layers.2.eh_proj.weight", {}, False),
        ("model.layers.2.eh_proj.weight", {"num_nextn_predict_layers": 1}, True),
        ("model.layers.3.eh_proj.weight", {"num_nextn_predict_layers": 1}, False),
        ("model.layers.0.attn.masked_bias", {}, True),
        ("v_head.summary.weight", {}, True),
    ],
)
def test_a_tensor_that_is_not_loaded_is_refused_unless_scoring_never_uses_it(
    perplexity, tmp_path, key, declared, is_harmless
):
    folder = Path(save(tmp_path / "m", llama(**declared), "gpt2"))
    right, path = perplexity(folder).json, folder / "model.safetensors"
    tensors = {name: one.clone() for name, one in load_file(path).items()}
    save_file(tensors | {key: torch.ones(16)}, path, {"format": "pt"})
    if is_harmless:
        assert perplexity(folder).json == right
    else:
        perplexity(folder).assert_one_line(key)


def test_an_adapter_other_weights_and_a_stale_manifest_are_refused(perplexity, tmp_path):
    folder = Path(save(tmp_path / "m", network := llama(), "gpt2"))
    torch.save(network.half().state_dict(), folder / "pytorch_model.bin")
    rehash(folder)
    assert perplexity(folder).code == 0
    flip_a_bit(folder / "model.safetensors")
    perplexity(folder).assert_one_line("model.safetensors", "hash")
    (folder / "SHA256SUMS").unlink()
    network.lm_head.weight.data *= 2
    torch.save(network.state_dict(), folder / "pytorch_model.bin")
    perplexity(folder).assert_one_line("pytorch_model.bin", "other weights")
    (folder / "adapter_config.json").write_text("{}")
    perplexity(folder).assert_one_line("adapter_config.json")


def test_a_tokenizer_is_repeatable_and_ends_with_the_token_that_is_named(tmp_path):
    made = tokenizer_of("gpt2")
    made.model.dropout = 0.9
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=made, eos_token="<turn>")
    wrapped.save_pretrained(tmp_path)
    loaded = named_tokenizer(str(tmp_path))
    assert loaded.encode(PROSE).ids == tokenizer_of("gpt2").encode(PROSE).ids
    assert separator(loaded) == made.token_to_id("<turn>") != separator(made)


def test_a_tokenizer_beside_a_checkpoint_needs_no_tokenizer_json(perplexity, tmp_path):
    config = TINY.model_copy(update={"vocab_size": VOCABULARY})
    save_checkpoint(tmp_path / "lm.pt", OperatorLM(config), config, 1)
    tokenizer_of("gpt2").model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    found = perplexity(tmp_path / "lm.pt", SHORT).json
    assert found["tokens"] == len(tokenizer_of("gpt2").encode(SHORT)) - 1


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_an_incomplete_file_in_a_models_folder_is_named(perplexity, tmp_path, name):
    path = Path(save(tmp_path / "m", llama(), "gpt2"), name)
    if name == "model.safetensors":
        path.write_bytes(path.read_bytes()[:-100])
        perplexity(path.parent).assert_one_line(name, "cut off")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    perplexity(path.parent).assert_one_line(name, "Git LFS pointer")


def test_resume_reuses_rows_only_while_the_weights_are_the_same(perplexity, tmp_path):
    model = save(tmp_path / "m", network := llama(), "gpt2")
    options = (PROSE * 3, "--resume", tmp_path / "sums", "--batch-rows", "1")
    first, again = perplexity(model, *options), perplexity(model, *options)
    assert first.json == again.json and "--resume" in again.err and "--resume" not in first.err
    network.lm_head.weight.data *= 2
    changed = perplexity(save(tmp_path / "m", network, "gpt2"), *options)
    assert "--resume" not in changed.err and changed.json["ppl"] > first.json["ppl"]


def test_stored_rows_without_the_start_token_get_a_note(tmp_path):
    np.save(tmp_path / "s.npy", [[1, 9, 9], [8, 9, 9]])
    model = save(tmp_path / "m", llama(), "llama2")
    result = cl33("perplexity", "--model", model, "--slice", tmp_path / "s.npy")
    assert result.code == 0 and "1 of 2 rows lack the start token" in result.err


def test_a_checkpoints_tokenizer_is_known_by_name_and_never_by_size(
    perplexity, tokenizer, tmp_path
):
    def checkpoint(vocab_size, **extras):
        config = TINY.model_copy(update={"vocab_size": vocab_size})
        save_checkpoint(tmp_path / "lm.pt", OperatorLM(config), config, 1, **extras)
        return tmp_path / "lm.pt"

    def bytes_of_stored_ids(path):
        found = cl33("perplexity", "--model", path, "--slice", tmp_path / "s.npy", "--json").json
        return found["bits_per_byte"] and round(
            2 * math.log2(found["ppl"]) / found["bits_per_byte"]
        )

    np.save(tmp_path / "s.npy", [[5, 262, 262]])  # GPT-2 spells 262 " the", and Llama 2's "b".
    assert bytes_of_stored_ids(checkpoint(50304, tokenizer="gpt2")) == 8
    assert bytes_of_stored_ids(checkpoint(50304, tokens=1)) == 8  # as `cl33 train` saves it
    perplexity(checkpoint(50304, tokenizer="other/neox")).assert_one_line("other/neox")
    perplexity(checkpoint(64000)).assert_one_line("not GPT-2's", "tokenizer.json")
    assert bytes_of_stored_ids(unnamed := checkpoint(50304)) is None
    assert "GPT-2's is assumed" in perplexity(unnamed, SHORT).err
    shutil.copy(Path(save(tmp_path / "m", llama(), "llama2"), "tokenizer.json"), tmp_path)
    assert bytes_of_stored_ids(unnamed) == 2
    assert (
        perplexity(unnamed, SHORT).json["tokens"] == len(tokenizer_of("llama2").encode(SHORT)) - 1
    )
