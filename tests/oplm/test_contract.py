"""Our model keeps the contract of `transformers`. Each test also runs on a tiny Llama."""

import inspect
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    DataCollatorWithFlattening,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
    dynamic_module_utils,
    pipeline,
)

from cl33.models.designs import OperatorLM
from cl33.oplm.modeling_cl33 import OperatorForCausalLM
from cl33.text.chat import Chat
from cl33.text.tokenizer import read_tokenizer
from tests.support import ROOT, TINY, markov_rows

IDS = torch.from_numpy(markov_rows(2, 9, 0))
TAMED = {"boost_scale": 0.005, "rotation_scale": 0.1}
OURS = {
    "centred": TAMED | {"attention": "record", "centred": True},
    "memories": TAMED | {"tied": False, "wedge_memory": "pairs", "tape_depth": 2},
}
GREEDY = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}


def built(kind):
    torch.manual_seed(0)
    if kind in OURS:
        return OperatorLM(TINY.model_copy(update=OURS[kind])).network.eval()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=67, num_hidden_layers=1, **sizes)).eval()


@pytest.fixture(params=["llama", *OURS])
def model(request):
    return built(request.param)


def close(ours, truth, tolerance=2e-5):
    torch.testing.assert_close(ours, truth, rtol=0, atol=tolerance, check_dtype=False)


def reloaded(model, folder, **options):
    model.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


@pytest.fixture(scope="module", autouse=True)
def modules_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = str(tmp_path_factory.mktemp("modules"))
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", folder)
        yield


@pytest.mark.parametrize("kept", [slice(3, None), slice(None, 6)], ids=["left", "right"])
def test_padding_changes_nothing(model, kept):
    mask = torch.ones_like(IDS)
    mask[0] = 0
    mask[0, kept] = 1
    padded = model(IDS, attention_mask=mask).logits
    close(padded[0, kept], model(IDS[:1, kept]).logits[0])
    close(padded[1], model(IDS[1:]).logits[0])


def test_the_loss_is_shared_out_over_accumulated_batches(model):
    labels = IDS.clone()
    labels[0, :4] = -100
    whole = model(IDS, labels=labels)
    truth = torch.nn.functional.cross_entropy(whole.logits[:, :-1].mT, labels[:, 1:])
    parts = (model(IDS[[row]], labels=labels[[row]], num_items_in_batch=13).loss for row in (0, 1))
    close(whole.loss, truth)
    close(sum(parts), truth)


@pytest.mark.parametrize("kind", ["llama", "centred"])
def test_packed_samples_do_not_see_each_other(kind):
    model, samples = built(kind), [IDS[0, :4], IDS[1]]
    batch = DataCollatorWithFlattening()([{"input_ids": one.tolist()} for one in samples])
    alone = torch.cat([model(one[None]).logits for one in samples], 1)
    close(model(**batch, use_cache=False).logits, alone)


def test_embeddings_stand_in_for_ids_and_logits_can_be_few(model):
    logits = model(IDS).logits
    close(model(inputs_embeds=model.get_input_embeddings()(IDS)).logits, logits)
    close(model(IDS, logits_to_keep=2, return_dict=False)[0], logits[:, -2:])


@pytest.mark.parametrize("beams", [1, 3])
def test_generation_is_the_same_with_a_cache_and_in_a_padded_batch(model, beams):
    mask = (torch.arange(9) >= torch.tensor([[3], [0]])).long()
    options = GREEDY | {"num_beams": beams, "output_logits": True, "return_dict_in_generate": True}
    cached, uncached = (
        model.generate(IDS, attention_mask=mask, use_cache=flag, **options)
        for flag in (True, False)
    )
    close(torch.stack(cached.logits), torch.stack(uncached.logits))
    alone = model.generate(IDS[:1, 3:], attention_mask=mask[:1, 3:], **options)
    assert cached.sequences[0, 3:].tolist() == alone.sequences[0].tolist()


def test_a_cached_token_costs_one_position(model):
    lengths = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: lengths.append(x[0].shape[1])
    )
    model.generate(IDS, attention_mask=torch.ones_like(IDS), **GREEDY)
    assert lengths == [9, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(model, dtype, tmp_path):
    half, truth = reloaded(model, tmp_path, dtype=dtype), model(IDS).logits
    assert half.dtype == dtype
    close(half(IDS).logits.float(), truth, 0.05)
    assert half.generate(IDS, attention_mask=torch.ones_like(IDS), **GREEDY).shape == (2, 15)
    with torch.autocast("cpu", dtype):
        close(model(IDS).logits.float(), truth, 0.05)


@pytest.mark.parametrize("place", [None, "disk"])
def test_a_round_trip_keeps_the_logits_also_when_offloaded(model, place, tmp_path):
    parts = {name: place for name, _ in model.named_children()}
    options = {"device_map": parts, "offload_folder": tmp_path / "disk"} if place else {}
    again = reloaded(model, tmp_path / "model", **options)
    close(again(IDS).logits, model(IDS).logits)


def test_tokens_can_be_added(model, tmp_path):
    before = model(IDS).logits
    model.resize_token_embeddings(70)
    again = reloaded(model, tmp_path)
    close(again(IDS).logits[..., :67], before)
    assert again(torch.tensor([[69, 1]])).logits.shape[-1] == again.config.vocab_size == 70


def test_a_pipeline_answers_a_chat(model):
    tokenizer = Chat.of(
        read_tokenizer(ROOT / "tests/released/bundle-0.3.0/tokenizer.json")
    ).tokenizer
    turn = [{"role": "user", "content": [{"type": "text", "text": "the cat"}]}]
    ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    truth = model.generate(**ids, **GREEDY)[0].tolist()
    assert len(truth) == 5 + 6
    (found,) = pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")(
        turn, return_tensors=True, **GREEDY
    )
    assert found["generated_token_ids"] == truth
    with pytest.raises(Exception, match="unknown role: robot"):
        tokenizer.apply_chat_template([{"role": "robot", "content": "a"}])


@pytest.mark.parametrize("kind", ["llama", *OURS])
def test_the_trainer_learns_the_same_with_accumulation(kind, tmp_path):
    def losses(rows, steps):
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        sizes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": steps}
        options = TrainingArguments(tmp_path, max_steps=3, learning_rate=0.01, **sizes, **quiet)
        data = [{"input_ids": row, "labels": row} for row in IDS] * 2
        trainer = Trainer(built(kind), options, train_dataset=data)
        return trainer.train().training_loss, trainer.evaluate(data)["eval_loss"]

    (during, after), accumulated = losses(4, 1), losses(1, 4)
    assert after < during and accumulated == pytest.approx((during, after), rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("centred", "output_attentions", True),
        ("centred", "token_type_ids", IDS),
        ("centred", "attention_mask", torch.ones(2, 1, 9, 9)),
        ("memories", "position_ids", torch.arange(9)[None] % 5),
        ("memories", "attention_mask", (IDS > -1) & (torch.arange(9) != 4)),
    ],
)
def test_what_ours_cannot_honour_is_refused_by_name(kind, name, value):
    with pytest.raises(ValueError, match=name):
        built(kind)(IDS, **{name: value})


def test_the_modeling_file_names_every_file_that_it_needs():
    """From a local folder, transformers 5.5 copies no file that is imported only indirectly."""
    path = inspect.getfile(OperatorForCausalLM)
    needed = {Path(one).stem for one in dynamic_module_utils.get_relative_import_files(path)}
    assert needed == set(dynamic_module_utils.get_relative_imports(path))
