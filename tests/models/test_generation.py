from functools import partial

import numpy as np
import pytest
import torch

from cl33.api import AuditError
from cl33.bundle.checkpoints import save_checkpoint
from cl33.measure.logits import Logits
from cl33.measure.scoring import Scorer
from cl33.models import designs
from cl33.models.causal_lm import ProtocolLM, continued
from tests.support import TINY, cl33, markov_rows

CPU = torch.device("cpu")
TAMED = TINY.model_copy(update={"boost_scale": 0.005, "rotation_scale": 0.1, "attention": "record"})


def built(design="whole", config=TAMED):
    torch.manual_seed(0)
    return designs.build(design, config).eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("design", "config"), [("whole", TINY), *((design, TAMED) for design in designs.BUILDERS)]
)
@pytest.mark.parametrize("count", [20, 30])
def test_each_token_is_the_whole_passs_choice(design, config, count):
    """The longer text outgrows the context of 32, after which the model sees its end."""
    model, tokens = built(design, config), markov_rows(1, 5, 0)[0].tolist()
    for token in continued(model, CPU, list(tokens), [], count):
        assert token == model(torch.tensor([tokens[-32:]]))[0, -1].argmax()
        tokens.append(token)
    assert len(tokens) == 5 + count


def test_tokens_are_drawn_from_the_top_k_at_the_temperature_until_an_end():
    def written(ends=(), **sampling):
        fixed = Logits(torch.tensor([[0.1, 0.6, 0.3]]).log())
        return continued(built(), CPU, [0], list(ends), 1000, lambda _: fixed, **sampling)

    counts = torch.tensor(written(temperature=0.5, top_k=2)).bincount()
    assert counts.tolist() == [0, pytest.approx(800, abs=40), pytest.approx(200, abs=40)]
    assert written([1], temperature=1e-300) == [] and len(written([0, 2], temperature=1)) < 30


def test_logits_that_are_not_finite_give_no_token():
    model = built()
    model.lm_head.bias[3] = torch.nan
    with pytest.raises(AuditError, match="not finite"):
        continued(model, CPU, [1], [], 1)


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
    scorer = Scorer(model, ids, CPU)
    network = ProtocolLM(model, CPU, partial(scorer.logits, cut))
    steps = torch.cat([network(ids[:1, :end]).logits[:, -1] for end in range(1, 9)])
    nats = float(torch.nn.functional.cross_entropy(steps, ids[0, 1:], reduction="sum"))
    scored = scorer.nats([0], [cut, "native"])
    assert scored[cut] == pytest.approx(nats, rel=1e-6) != scored["native"]


def test_the_commands_mistakes_get_one_line(writer, tiny):
    writer("Hi", "--cut", "Bs_other").assert_one_line("Bs_other", "--slice")
    writer("Hi", "--cut", "zero:emitter.backbone.layers").assert_one_line("changes nothing")
    writer("Hi", "--cut", "x", "--cut-file", "none.py").assert_one_line("none.py")
    writer("Hi", "--temperature", "nan").assert_one_line("temperature")
    writer("Hi " * 40).assert_one_line("1 to 32")
    cl33("generate", "Hi", "--ckpt", tiny / "lm.pt").assert_one_line("tokenizer.json")
