import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cl33.errors import Unsupported
from cl33.measure import backend, tiles
from cl33.measure.devices import precision, use_true_fp32
from cl33.measure.scoring import SWAP, Score, Scorer
from tests.support import markov_rows, tiny_model

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def awkward_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE", (37, 13))


@pytest.fixture(scope="module")
def model():
    return tiny_model(steps=10)


def plain_nats(logits, ids):
    return F.cross_entropy(logits.double().transpose(1, 2), ids[:, 1:], reduction="none").sum(1)


def test_sums_are_divided_once():
    score = Score(np.array([100.0, 30.0]), np.array([100.0, 10.0]))
    assert math.log(score.perplexity) == pytest.approx(1.1818, abs=1e-4)


@pytest.mark.parametrize(("batch", "length"), [(5, 33), (1, 2), (24, 8), (7, 18)])
def test_every_cut_agrees_with_full_logits(model, batch, length):
    ids = torch.from_numpy(markov_rows(24, length, 0))
    record = model.emit(ids[:, :-1])
    records = {
        "native": record,
        "ops_off": record._replace(Bs=0 * record.Bs),
        "Bq_off": record._replace(Bq=0 * record.Bq),
        "Bk_off": record._replace(Bk=0 * record.Bk),
        "record_off": type(record)(*(0 * stream for stream in record)),
        "Bs_mean": record._replace(Bs=record.Bs.mean((0, 1)).expand_as(record.Bs)),
        "Bs_other": record._replace(Bs=record.Bs.roll(-12, 0)),
        "Bs_times_0.25": record._replace(Bs=record.Bs / 4),
    }
    truth = {cut: model(ids[:, :-1], lambda _, put=put: put) for cut, put in records.items()}
    inner = "scan_shuffled" if length > 2 else "scan_pinned"  # One position has no other order.
    truth[inner] = model.head(model.read(record, inner))
    scorer = Scorer(model, ids, CPU)
    parts = [scorer.nats(rows.tolist(), list(truth)) for rows in torch.arange(24).split(batch)]
    for cut, logits in truth.items():
        ours = np.concatenate([part[cut] for part in parts])
        assert ours == pytest.approx(plain_nats(logits, ids).numpy(), abs=1e-5 * length), cut


def test_cuts_share_one_run_of_our_emitter_but_the_swap_test_and_a_modules_cut_do_not(model):
    cuts, runs = ["native", "ops_off", "Bq_off", "scan_pinned", "zero:emitter.streams"], []
    scorer = Scorer(model, torch.from_numpy(markov_rows(2, 17, 0)), CPU, model)
    alone = {cut: scorer.nats([0, 1], [cut])[cut] for cut in [*cuts, "record_off"]}
    with model.emitter.backbone.register_forward_hook(lambda *_: runs.append(1)):
        together = scorer.nats([0, 1], [*cuts, SWAP])
    assert len(runs) == 3 and all((together[cut] == alone[cut]).all() for cut in cuts)
    assert together["zero:emitter.streams"] == pytest.approx(alone["record_off"])


def test_a_readout_that_differs_from_forward_is_not_used():
    model, ids = tiny_model(), torch.from_numpy(markov_rows(3, 9, 0))
    honest = model.forward
    model.forward = lambda ids, edit=None: 3 * honest(ids, edit)
    scorer = Scorer(model, ids, CPU)
    results = scorer.nats([0, 1, 2], ["eta_off", "native"])
    assert results["native"] == pytest.approx(plain_nats(model.forward(ids[:, :-1]), ids).numpy())
    assert isinstance(results["eta_off"], Unsupported) and "differ" in str(results["eta_off"])


def test_a_forward_that_differs_on_one_late_row_is_what_is_scored():
    model, ids = tiny_model(), torch.from_numpy(markov_rows(6, 9, 0))
    honest = model.forward

    def forward(some, edit=None):
        return honest(some, edit) * (1 + (some == ids[5, :-1]).all(1))[:, None, None]

    model.forward, scorer = forward, Scorer(model, ids, CPU)
    early, late = (scorer.nats(rows, ["Bq_off", "eta_off"]) for rows in ([0, 1, 2], [3, 4, 5]))
    truth = forward(ids[3:, :-1], lambda record: record._replace(Bq=0 * record.Bq))
    assert late["Bq_off"] == pytest.approx(plain_nats(truth, ids[3:]).numpy())
    assert early["eta_off"].shape == (3,) and isinstance(late["eta_off"], Unsupported)


def test_an_inner_cut_that_the_model_ignores_is_never_a_ratio_of_one():
    model, ids = tiny_model(), torch.from_numpy(markov_rows(3, 9, 0))
    read = model.read
    model.read = lambda record, cut=None: read(record, None if cut == "eta_off" else cut)
    results = Scorer(model, ids, CPU).nats([0, 1, 2], ["eta_off", "scan_pinned"])
    assert isinstance(results["eta_off"], Unsupported) and results["scan_pinned"].shape == (3,)


@pytest.mark.parametrize("scale", [1, 300])
@pytest.mark.parametrize("poison", [None, torch.nan, torch.inf])
def test_tiles_are_exact_at_any_scale_and_never_hide_a_bad_logit(scale, poison):
    logits = scale * torch.randn(50, 41, generator=torch.Generator().manual_seed(0))
    targets = torch.arange(50) % 41
    truth = F.cross_entropy(logits.double(), targets, reduction="none")
    if poison is not None:
        logits[7, 30], truth[7] = poison, torch.nan
    losses = tiles.scan_vocabulary(tiles.columns, logits, targets, 41).losses
    torch.testing.assert_close(losses, truth, equal_nan=True, atol=1e-5, rtol=0)


@pytest.mark.parametrize("late", [70.0, 200.0, -200.0])
def test_a_first_tile_of_small_logits_does_not_vouch_for_the_rest(late):
    logits = torch.randn(50, 41, generator=torch.Generator().manual_seed(0))
    logits[:, 13:] += late
    given, targets = logits.clone(), torch.arange(50) % 41
    truth = F.cross_entropy(logits.double(), targets, reduction="none")
    losses = tiles.scan_vocabulary(tiles.columns, logits, targets, 41).losses
    torch.testing.assert_close(losses, truth, atol=1e-5, rtol=0)
    assert logits.equal(given)


def test_padding_logits_of_minus_infinity_are_sound_unless_one_is_the_target():
    logits = torch.randn(50, 41, generator=torch.Generator().manual_seed(0))
    logits[:, 24:] = -torch.inf  # This covers a part of one tile, and the whole of the next.
    targets = torch.arange(50) % 25
    truth = F.cross_entropy(logits.double(), targets, reduction="none")
    losses = tiles.scan_vocabulary(tiles.columns, logits, targets, 41).losses
    torch.testing.assert_close(losses, truth, atol=1e-5, rtol=0)
    assert losses.isinf().sum() == 2


def test_the_other_back_end_gives_the_same_products(monkeypatch):
    if "onednn" not in backend.product_rates():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(backend, "product_rates", lambda: {"blas": 1.0, "onednn": 2.0})
    x, weight, bias = torch.randn(2, 300, 70), torch.randn(90, 70), torch.randn(90)
    with backend.fastest_products():
        ours = [F.linear(x, weight[5:], bias[5:]), F.linear(x.transpose(0, 1), weight)]
    torch.testing.assert_close(ours[0], F.linear(x, weight[5:], bias[5:]), atol=1e-4, rtol=0)
    torch.testing.assert_close(ours[1], F.linear(x.transpose(0, 1), weight), atol=1e-4, rtol=0)


def test_tf32_is_turned_off_again():
    torch.set_float32_matmul_precision("medium")
    torch.backends.cudnn.allow_tf32 = True
    use_true_fp32()
    assert set(precision().values()) == {"float32", "highest", "off"}
