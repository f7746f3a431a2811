from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch

from cl33.api import AuditError
from cl33.bundle.checkpoints import save_checkpoint
from cl33.measure.generation import Sampler, generate, next_logits
from cl33.measure.scoring import Scorer
from cl33.models import designs
from tests.support import TINY, cl33, markov_rows

CPU = torch.device("cpu")
TAMED = TINY.model_copy(update={"boost_scale": 0.005, "rotation_scale": 0.1, "attention": "record"})


def built(design="whole", config=TAMED):
    torch.manual_seed(0)
    return designs.build(design, config).eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("design", "config"), [("whole", TINY), *((design, TAMED) for design in designs.BUILDERS)]
)
def test_each_step_gives_the_logits_of_the_whole_pass(design, config):
    """The text outgrows the context of 32, after which the model sees its end."""
    model, text = built(design, config), markov_rows(1, 36, 0)[0].tolist()
    tokens = text[:5]
    for logits, token in zip(next_logits(model, tokens, CPU), text[5:], strict=False):
        whole = model(torch.tensor([tokens[-32:]]))[0, -1]
        torch.testing.assert_close(logits, whole, rtol=0, atol=2e-5)
        tokens.append(token)
    assert tokens == text


def test_a_token_costs_our_model_one_position():
    model, lengths = built(), []
    for part in (model.emitter.streams, model.readout.tower):
        part.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    assert len(list(islice(generate(model, [1, 2, 3], CPU), 4))) == 4
    assert lengths == [3, 1] + [1, 1] * 3


def test_the_sampler_draws_from_the_top_k_at_its_temperature():
    logits = torch.tensor([0.1, 0.6, 0.3]).log()
    sampler = Sampler(temperature=0.5, top_k=2)
    counts = torch.tensor([sampler(logits) for _ in range(1000)]).bincount()
    assert counts.tolist() == [0, pytest.approx(800, abs=40), pytest.approx(200, abs=40)]
    assert Sampler(0)(logits) == Sampler(1e-300, top_k=99)(logits) == 1


def test_logits_that_are_not_finite_give_no_token():
    model = built()
    model.head_bias[3] = torch.nan
    with pytest.raises(AuditError, match="not finite"):
        next(generate(model, [1], CPU))


@pytest.fixture(scope="module")
def writer(tokenizer, tmp_path_factory):
    """Runs the command on an untrained model with GPT-2's vocabulary."""
    config = TAMED.model_copy(update={"vocab_size": 50257})
    path = tmp_path_factory.mktemp("writer") / "lm.pt"
    save_checkpoint(path, built(config=config), config, 0, tokens=0)
    return lambda *arguments: cl33("generate", "--ckpt", path, "--tokens", 6, *arguments)


def test_the_command_is_seeded_and_shows_the_cut_beside_the_native_text(writer, tokenizer):
    alone, both = writer("Hi", "--json").json, writer("Hi", "--json", "--cut", "ops_off").json
    assert alone["ids"]["native"] == both["ids"]["native"] != both["ids"]["ops_off"]
    assert alone["ids"] != writer("Hi", "--json", "--seed", 1).json["ids"]
    assert alone["text"]["native"] == tokenizer.decode(alone["ids"]["native"])
    native, same = writer("A\nb\x1b", "--cut", "Bs_times_1").out.splitlines()
    assert native.startswith("native      A\\nb\\x1b") and same == "Bs_times_1" + native[10:]
    assert len(writer("", "--json").json["ids"]["native"]) == 6


def test_the_command_takes_every_kind_of_cut(writer, tmp_path):
    rows, source = tmp_path / "rows.npy", tmp_path / "cuts.py"
    np.save(rows, markov_rows(2, 4, 0))
    source.write_text("from cl33.api import cut\ncut('blank')(lambda r: [0 * one for one in r])")

    def written(cut):
        options = ("--slice", rows, "--cut-file", source, "--temperature", 0, "--json")
        return writer("Hi", "--cut", cut, *options).json["ids"][cut]

    assert written("blank") == written("zero:emitter") == written("record_off") != written("native")
    assert {len(written(cut)) for cut in ("scan_shuffled", "Bs_other", "mean:readout.tower")} == {6}


@pytest.mark.parametrize("cut", ["Bs_mean", "eta_off"])
def test_a_cut_model_writes_what_the_audit_scores(cut):
    model, ids = built(), torch.from_numpy(markov_rows(2, 9, 0))
    scorer, tokens, nats = Scorer(model, ids, CPU), ids[0, :1].tolist(), 0.0
    steps = next_logits(model, tokens, CPU, partial(scorer.logits, cut))
    for token, logits in zip(ids[0, 1:].tolist(), steps, strict=False):
        nats -= float(logits.log_softmax(0)[token])
        tokens.append(token)
    scored = scorer.nats([0], [cut, "native"])
    assert scored[cut] == pytest.approx(nats, rel=1e-6) != scored["native"]


def test_the_commands_mistakes_get_one_line(writer, tiny):
    writer("Hi", "--cut", "Bs_other").assert_one_line("Bs_other", "--slice")
    writer("Hi", "--cut", "zero:emitter.backbone.layers").assert_one_line("changes nothing")
    writer("Hi", "--cut", "x", "--cut-file", "none.py").assert_one_line("none.py")
    writer("Hi", "--temperature", "nan").assert_one_line("temperature")
    writer("Hi " * 40).assert_one_line("1 to 32")
    cl33("generate", "Hi", "--ckpt", tiny / "lm.pt").assert_one_line("tokenizer.json")
