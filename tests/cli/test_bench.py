"""What the benchmark counts and checks. Its times are not tested."""

import pytest
import torch
import torch.nn.functional as F

from cl33.bench import plain, timing
from cl33.bench.timing import count_operations
from cl33.measure import backend
from cl33.models.config import ProbeConfig
from tests.support import CHAT, TINY, cl33


@pytest.fixture(autouse=True)
def small(monkeypatch):
    probe = ProbeConfig(record_width=90, hidden=8, vocab_size=TINY.vocab_size)
    monkeypatch.setattr(timing, "ROOF_SIDES", {"cpu": (64,)})
    monkeypatch.setattr(timing.config, "PUBLISHED_SHAPE", TINY)
    monkeypatch.setattr(timing.config, "PUBLISHED_PROBE_SHAPE", probe)


def test_it_times_both_ways_of_each_job_in_each_round():
    result = cl33("bench", "--rounds", 2, "--json")
    found = result.json
    assert result.code == 0 and found["agrees"] and not found["gave_way"]
    assert {
        len(found["seconds"][job][way]) for job in found["seconds"] for way in ("plain", "ours")
    } == {2}
    seconds = found["seconds"]["grid"]
    fair = [a / b for a, b in zip(seconds["plain, same back end"], seconds["ours"], strict=True)]
    assert found["grid_speedup_same_backend"] == pytest.approx(sum(fair) / 2)
    assert found["operations"]["grid"] > found["operations"]["heldout"] > 0
    rate = sum(found["operations"].values()) / sum(
        sum(found["seconds"][job]["ours"]) / 2 for job in ("grid", "heldout")
    )
    assert found["roof_fraction"] == pytest.approx(rate / max(found["product_rates"].values()))


def test_a_foreign_model_goes_through_the_binder(release):
    arguments = ("bench", "--rounds", 1, "--ckpt", release("research") / CHAT)
    cl33(*arguments).assert_one_line("--trust-code")
    result = cl33(*arguments, "--trust-code")
    assert result.code == 0 and "the two ways agree" in result.out and "speed-up" in result.out
    ours, *theirs, ratio = (float(line[28:].split()[0]) for line in result.out.splitlines()[-4:])
    assert ratio == pytest.approx(ours / sum(theirs), abs=0.02)


def test_a_disagreement_fails_it(monkeypatch):
    nats = plain.nats
    monkeypatch.setattr(plain, "nats", lambda *given: 1.0001 * nats(*given))
    result = cl33("bench", "--rounds", 1)
    assert result.code == 1 and "DISAGREE" in result.out


def test_mistakes_get_one_line(tmp_path):
    cl33("bench", "--device", "tpu").assert_one_line("tpu")
    cl33("bench", "--probe", tmp_path / "p.pt").assert_one_line("--ckpt")


@pytest.mark.parametrize("lead", [1, 2])
def test_products_are_counted_on_either_back_end_and_attention_by_half(monkeypatch, lead):
    if lead > 1 and "onednn" not in backend.product_rates():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(backend, "product_rates", lambda: {"blas": 1.0, "onednn": lead})
    x, weight, heads = torch.randn(300, 70), torch.randn(90, 70), torch.randn(1, 2, 16, 8)
    with backend.fastest_products():
        F.linear(x, weight)  # the first of a shape is checked, and so made twice
        assert count_operations(lambda: F.linear(x, weight)) == 2 * 300 * 70 * 90
    attention = count_operations(
        lambda: F.scaled_dot_product_attention(*[heads] * 3, is_causal=True)
    )
    assert attention == 2 * (2 * 2 * 16 * 16 * 8) // 2
