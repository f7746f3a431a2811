"""The adapter for lm-evaluation-harness, and the claim that stands on it."""

import importlib
import json
import math
import shutil
import sys

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
)

from cl33 import paths
from cl33.api import AuditError, Subject, Unsupported, open_bundle
from cl33.bundle.release import END_OF_TEXT, VOCABULARY
from cl33.bundle.slices import Slice
from cl33.studies import parity
from cl33.text.tokenizer import encode
from tests import families
from tests.support import audit, rehash

lm_eval = pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from cl33 import harness  # noqa: E402

TEXTS = [
    "The café opened in 1920, and served tea to all who came in from the rain. " * 4,
    "A short one.",
    "def twice(x):\n    return 2 * x\n",
]


def save_gpt2(folder, tokenizer, uniform=False):
    """A plain model with a context of 24, so that texts need several windows."""
    torch.manual_seed(0)
    shape = {"n_positions": 24, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
    network = GPT2LMHeadModel(GPT2Config(**shape))
    if uniform:
        network.lm_head.weight.data.zero_()
    network.save_pretrained(folder)
    copy = Tokenizer.from_str(tokenizer.to_str())
    PreTrainedTokenizerFast(tokenizer_object=copy, eos_token="<|endoftext|>").save_pretrained(
        folder
    )
    return str(folder)


@pytest.fixture(scope="module")
def plain(tokenizer, tmp_path_factory):
    return save_gpt2(tmp_path_factory.mktemp("plain"), tokenizer)


def local_tasks(folder):
    lines = [{"text": text, "start": text[:9], "ends": [text[9:40], "no"]} for text in TEXTS]
    (folder / "data.json").write_text(json.dumps(lines))
    data = {"data_files": {"test": str(folder / "data.json")}, "cache_dir": str(folder)}
    shared = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    kinds = {
        "multiple_choice": {"doc_to_text": "start", "doc_to_choice": "ends", "doc_to_target": 0},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text"},
        "generate_until": {
            "doc_to_text": "text",
            "doc_to_target": "start",
            "generation_kwargs": {"until": ["ing"], "max_gen_toks": 8, "do_sample": False},
        },
    }
    return [{"task": kind, "output_type": kind, **shared, **rest} for kind, rest in kinds.items()]


def test_it_answers_a_local_task_as_the_harnesss_own_class_does(plain, tmp_path):
    def answers(model):
        manager = TaskManager(include_defaults=False)
        found = lm_eval.simple_evaluate(
            model, tasks=local_tasks(tmp_path), task_manager=manager, bootstrap_iters=0
        )
        return {task: [one["resps"] for one in some] for task, some in found["samples"].items()}

    ours = answers(harness.HarnessModel(Subject.open(plain)))
    theirs = answers(HFLM(plain, device="cpu", dtype="float32"))
    assert ours["generate_until"] == theirs["generate_until"] and ours["generate_until"][0][0][0]
    for task in ("multiple_choice", "loglikelihood_rolling"):
        assert np.array(ours[task]) == pytest.approx(np.array(theirs[task]), rel=1e-5)


def asked(*arguments):
    return Instance("loglikelihood", {}, arguments, 0)


PAIRS = [
    ("The ferry", " left the harbour"),
    ("The ferry \n", "left"),
    ("", "The ferry"),
    ("", "<s>The ferry"),
    ("<s>The", " ferry"),
    ("at dawn</s>", " the ሰ"),
    ("they went to wor", "k at dawn"),
    (families.PROSE * 3, " sharp"),
]
PROMPTS = [
    ("The ferry", {"until": [], "max_gen_toks": 12}),
    ("<s>The ferry", {"until": "e", "max_new_tokens": 12}),
    (families.PROSE * 3, {"until": ["\n"], "max_gen_toks": 6, "repetition_penalty": 5.0}),
]


@pytest.mark.parametrize("family", families.FAMILIES)
def test_it_follows_the_harnesss_own_class_on_each_family_of_tokenizer(family, tmp_path):
    size = families.tokenizer_of(family).get_vocab_size()  # Each id that it writes has a spelling.
    folder = families.save(tmp_path, families.llama(vocab_size=size), family)
    ours = harness.HarnessModel(Subject.open(folder))
    # Its cache of logits confuses two requests that part the same tokens at different places.
    theirs = HFLM(folder, device="cpu", dtype="float32", logits_cache=False)
    for method, requests in (
        ("loglikelihood", PAIRS),
        ("loglikelihood_rolling", [(families.PROSE * 2,), ("<s>a </s> b",), ("",)]),
    ):
        found, truth = (
            getattr(one, method)([asked(*r) for r in requests]) for one in (ours, theirs)
        )
        assert np.array(found) == pytest.approx(np.array(truth), rel=1e-5)
    prompts = [asked(*prompt) for prompt in PROMPTS]
    assert ours.generate_until(prompts) == theirs.generate_until(prompts) != [""] * 3
    assert (ours.max_length, ours.eot_token_id) == (theirs.max_length, theirs.eot_token_id)


def test_a_masked_lm_is_refused(tmp_path):
    folder = families.save(tmp_path, BertForMaskedLM(BertConfig(**families.SIZES)), "wordpiece")
    with pytest.raises(AuditError, match="not a causal LM"):
        harness.HarnessModel(Subject.open(folder))


def test_a_slice_is_spelt_by_its_owners_tokenizer(tmp_path):
    network = families.llama()
    network.lm_head.weight.data.zero_()
    texts = ["the ሰላም work", "at dawn"]
    one, other = (families.tokenizer_of("llama2").encode(text).ids for text in texts)
    owner = Subject.open(families.save(tmp_path, network, "llama2"))
    owner = owner.on(Slice("text", np.array([one + other])))
    truth = math.log2(families.VOCABULARY) * (len(one + other) - 2) / len("".join(texts).encode())
    assert parity.bits_per_byte(owner, owner) == pytest.approx(truth, rel=1e-6)


def test_on_a_foreign_model_padding_changes_nothing(foreign):
    numerals = Tokenizer(models.WordLevel({str(n): n for n in range(100)} | {"</s>": 100}, "0"))
    numerals.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    numerals.save(str(foreign / "tokenizer.json"))
    rehash(foreign)
    subject = open_bundle(foreign, trust_code=True).subject(slice="frozen")
    model, rows = harness.HarnessModel(subject, batch_size=3), subject.slice.ids.tolist()
    spelt = [list(map(numerals.id_to_token, row)) for row in rows]
    requests = [
        asked(words[0], "".join(f" {word}" for word in words[1:length]))
        for words, length in zip(spelt, (33, 5, 2), strict=False)
    ]
    together = [nats for nats, _ in model.loglikelihood(requests)]
    assert together == pytest.approx([model.loglikelihood([one])[0][0] for one in requests], 1e-5)
    assert -together[0] == pytest.approx(subject.score().nats[0], 1e-5)
    (text,) = model.generate_until([asked("3 16", {"until": [], "max_gen_toks": 4})])
    assert len(text.split()) == 4 and model.loglikelihood([asked("3 16", f" {text}")])[0][1]


def test_a_blind_guess_costs_its_bits_for_every_token_over_the_bytes(tokenizer, plain, tmp_path):
    one, other = encode(TEXTS[:2])
    rows = Slice("text", np.array([[*one, END_OF_TEXT, *other]]))
    blind = Subject.open(save_gpt2(tmp_path, tokenizer, uniform=True)).on(rows)
    truth = math.log2(VOCABULARY) * len(one + other) / len("".join(TEXTS[:2]).encode())
    assert parity.bits_per_byte(blind, blind) == pytest.approx(truth, rel=1e-6)
    assert parity.bits_per_byte(Subject.open(plain), blind) > 1.05 * truth  # confident and wrong


def test_bits_per_byte_uses_the_harnesss_windows_and_reads_special_tokens_as_text(plain, tokenizer):
    subject = Subject.open(plain)

    def nats(text):
        rows = subject.on(Slice("text", np.array(encode([text]))))
        return parity.bits_per_byte(rows, rows) * len(text.encode()) * math.log(2)

    rolling = HFLM(plain, device="cpu", dtype="float32").loglikelihood_rolling
    assert nats(TEXTS[0]) == pytest.approx(-rolling([asked(TEXTS[0])])[0], rel=1e-5)
    assert nats("<|endoftext|>") > -2 * rolling([asked("<|endoftext|>")])[0]


def test_the_claim_is_reported_with_a_paired_interval_and_names_an_unmatched_peer(plain, tmp_path):
    shutil.copy(paths.REFERENCE / "lm.pt", tmp_path)
    np.save(tmp_path / "few.npy", np.load(paths.REFERENCE / "frozen.npy")[:8, :40])
    (tmp_path / "ledger.toml").write_text(
        '[checkpoints.lm]\nfile = "lm.pt"\n[slices.few]\nfile = "few.npy"\n'
        '[rows.b]\nclaim = "parity.bits_per_byte"\ncheckpoint = "lm"\nslice = "few"\n'
        'of = ["model", "peer", "excess"]'
    )
    rehash(tmp_path)
    result = audit(tmp_path, "--device=cpu", "-k", "bits_per_byte", "--peer", plain)
    model, peer, excess = (result.rows[f"b-{name}"] for name in ("model", "peer", "excess"))
    assert result.code == 0 and len(result.having("reported")) == 3
    assert excess["measured"] == pytest.approx(model["measured"] - peer["measured"])
    assert excess["interval"][0] < excess["measured"] < excess["interval"][1] < 0
    assert "not token-matched" in excess["caution"]


def test_what_is_missing_is_unmeasured_with_the_command_that_gets_it(tiny, tmp_path, monkeypatch):
    def detail(*options):
        result = audit(tiny, "--device=cpu", "--studies", "-k", "floor or excess", *options)
        (key,) = result.having("unmeasured")
        assert result.code == 0
        return result.rows[key]["detail"]

    assert "--bits-per-byte" in detail()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert "hf download EleutherAI/pythia-160m --revision step5000" in detail("--bits-per-byte")


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "cl33.harness")
    monkeypatch.setitem(sys.modules, "lm_eval.models.huggingface", None)
    with pytest.raises(Unsupported, match=r"pip install ..\[harness\]"):
        importlib.import_module("cl33.harness")
