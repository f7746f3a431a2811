"""Each fault goes into a bundle with a valid manifest, and must fail exactly the rows named.

Where it makes sense the bundle's own figures are frozen again or left aside, so that they cannot
catch it.
"""

import shutil
from decimal import Decimal
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cl33.api import Settings, freeze, open_bundle
from cl33.models.designs import OperatorLM
from cl33.oplm.probe import Probe
from tests.support import (
    PROBE,
    SOURCES,
    arrays_of,
    audit,
    checkpoint_of,
    ledger_of,
    markov_rows,
    rehash,
    rewrite,
    through_its_parts,
)

CARDS = {f"card-{source}" for source in SOURCES}


def refrozen(folder, *options):
    freeze(folder, Settings(trust_code=True))
    return rehashed(folder, *options)


def rehashed(folder, *options):
    rehash(folder)
    result = audit(folder, "--trust-code", "--device=cpu", "-v", *options)
    assert (result.code != 0) == bool(result.having("fail", "error"))
    return result


def caught(folder):
    """Returns the rows that err or fail, but for frozen figures, which any change would move."""
    result = rehashed(folder)
    frozen = {key for key, row in result.rows.items() if row["basis"] == "frozen"}
    return result.having("error") | result.having("fail") - frozen


def test_the_sound_twins_are_not_accused(mine, foreign):
    for folder in (mine, foreign):
        result = refrozen(folder, "--studies")
        assert result.code == 0 and result.having("pass") >= {"swap", "causal"}
        assert result.having("pass", "not-replicated") >= {"floor", "readable"}
        assert not result.rows["zero_jump"]["caution"]
        assert result.rows["causal"]["covered"] == "every split"
        assert result.rows["record_only"]["cannot_fail"] == (
            "record_only" not in result.having("pass")
        )
        assert result.rows["cut-Bs_mean"]["interval"] and result.rows["total-top1"]["interval"]


# What each adds to the logits, from the model and the ids.
TOKEN_PATHS = {
    "strong": lambda lm, ids: lm.embedding[ids] @ lm.embedding.T,
    "faint": lambda lm, ids: 1e-3 * torch.eye(67)[ids],
    "the last position only": lambda lm, ids: (
        torch.eye(67)[ids] * (ids * 0 + 1).cumsum(1).eq(32)[..., None]
    ),
    "one token only": lambda lm, ids: torch.eye(67)[ids] * (ids == 7)[..., None],
}


@pytest.mark.parametrize("path", TOKEN_PATHS)
def test_a_token_path_in_our_model(mine, monkeypatch, path):
    honest = OperatorLM.forward

    def forward(lm, ids, edit=None):
        return honest(lm, ids, edit) + TOKEN_PATHS[path](lm, ids)

    monkeypatch.setattr(OperatorLM, "forward", forward)
    result = refrozen(mine)
    assert result.having("fail") - {"floor"} == {"swap"} and not result.having("error")
    assert path == "strong" or "floor" in result.having("pass")
    assert "eta_off" in result.having("unmeasured")  # The readout alone is not this model.


def test_a_token_path_through_state_kept_on_our_module(mine, monkeypatch):
    emit, read = OperatorLM.emit, OperatorLM.read
    through_its_parts(monkeypatch)
    monkeypatch.setattr(
        OperatorLM, "emit", lambda lm, ids: emit(lm, vars(lm).update(seen=ids) or ids)
    )

    def leaking(lm, record, cut=None):
        return read(lm, record, cut) + 0.01 * lm.embedding[lm.seen[:, :1]]

    through_its_parts(monkeypatch)
    monkeypatch.setattr(OperatorLM, "read", leaking)
    result = refrozen(mine)
    assert result.having("fail", "error") == {"swap"} and {"floor", "causal"} <= result.having(
        "pass"
    )


def mixed_with_its_batch(record):
    return type(record)(*(0.7 * one + 0.3 * one.mean(0, keepdim=True) for one in record))


@pytest.mark.parametrize(
    ("owner", "name", "change", "words", "spared"),
    [
        (OperatorLM, "emit", mixed_with_its_batch, "depend on its batch", set()),
        (OperatorLM, "read", partial(F.dropout, p=0.1), "not repeatable", {"readable"}),
        (Probe, "read", partial(F.dropout, p=0.1), "probe is not repeatable", {"floor", "swap"}),
        (Probe, "read", lambda x: x - x.mean(0), "depend on its batch", {"floor", "causal"}),
    ],
)
def test_an_unmet_assumption_is_named_and_nothing_else_is_accused(
    mine, monkeypatch, owner, name, change, words, spared
):
    honest = getattr(owner, name)
    through_its_parts(monkeypatch)
    monkeypatch.setattr(owner, name, lambda *arguments: change(honest(*arguments)))
    result = audit(mine, "--device=cpu", "-m", "core")
    assert result.code == 1 and not result.having("fail")
    assert spared <= result.having("pass", "not-replicated")
    assert result.having("error") & {"floor", "readable"} == {"floor", "readable"} - spared
    assert all(words in result.rows[key]["detail"] for key in result.having("error"))


def test_a_ledger_cannot_excuse_a_bypass(mine, monkeypatch):
    honest = OperatorLM.forward
    monkeypatch.setattr(
        OperatorLM, "forward", lambda lm, ids, edit=None: honest(lm, ids, edit) + torch.eye(67)[ids]
    )
    with ledger_of(mine) as ledger:
        ledger["rows"]["swap"]["at_least"] = 0
    result = audit(mine, "--device=cpu", "-k", "swap")
    swap = result.rows["swap"]
    assert (result.code, swap["verdict"], swap["expected"]) == (1, "fail", "≤ 0.0001")
    assert "cannot loosen" in swap["caution"] and swap["covered"] == "all 10 rows"


LOGITS = "self.lm_head(self.assemble(Bs, Bq, Bk))"
KEEP = ("x = self.ln_f(x)\n", "x = self.kept = self.ln_f(x)\n")
FOREIGN_PATHS = {
    "strong": [(LOGITS, LOGITS + " + 0.02 * self.tok_emb(idx) @ self.tok_emb.weight.T")],
    "faint": [(LOGITS, LOGITS + " + 1e-3 * F.one_hot(idx, self.cfg.vocab_size)")],
    "kept on the module": [
        KEEP,
        (
            "s = self.scan(rotor(Bs))",
            "s = self.scan(rotor(Bs))\n        leak = 0.01 * self.kept[..., None, :1]",
        ),
        ("[scalar, s,", "[scalar + leak, s,"),
    ],
    "as wide as a stream": [
        KEEP,
        ("Bs, wedge_vv", "Bs + 0.01 * self.kept[..., :30].unflatten(-1, (2, 15)), wedge_vv"),
    ],
    "outside torch": [(LOGITS, LOGITS + " + 0.01 * torch.eye(101)[torch.tensor(idx.tolist())]")],
}


@pytest.mark.parametrize("path", FOREIGN_PATHS)
def test_a_token_path_in_foreign_code_binds_and_fails_the_swap_test(foreign, path):
    for old, new in FOREIGN_PATHS[path]:
        rewrite(foreign / "model_v2.py", old, new)
    assert caught(foreign) == {"swap"}


@pytest.mark.parametrize("shift", [1, 5])
def test_a_leak_from_later_tokens_in_our_emitter(mine, monkeypatch, shift):
    emit = OperatorLM.emit

    def peeking(lm, ids):
        later = torch.cat([ids[:, shift:], 0 * ids[:, :shift]], 1)
        return (record := emit(lm, ids))._replace(Bq=record.Bq + 1e-5 * later[..., None, None])

    through_its_parts(monkeypatch)
    monkeypatch.setattr(OperatorLM, "emit", peeking)
    assert caught(mine) - CARDS == {"causal"}


def test_a_leak_from_later_tokens_in_a_foreign_attention(foreign):
    rewrite(foreign / "model_v2.py", ".triu(1)", ".triu(2)")
    assert caught(foreign) == {"causal"}


def test_a_probe_that_is_handed_the_tokens(mine):
    with checkpoint_of(mine / "probe.pt") as saved:
        saved["config"]["record_width"] += 67
        weight = saved["model_state"]["hidden.weight"]
        saved["model_state"]["hidden.weight"] = torch.cat([weight, weight[:, :67]], 1)
    result = rehashed(mine)
    assert result.having("fail") == {"probe-inputs"}
    assert result.having("error") >= {"readable", "total-top1", *CARDS}


def test_a_foreign_script_that_mixes_the_tokens_into_the_probes_input(foreign):
    rewrite(foreign / "repro_reverse_readout.py", ".half().float()", " + ids[..., None] / 9")
    result = rehashed(foreign)
    assert "other than the record alone" in result.rows["record_only"]["detail"]
    assert result.rows["record_only"]["verdict"] == "fail"


def test_a_probe_from_another_checkpoint(mine, probe_of_another_model):
    shutil.copy(probe_of_another_model, mine)
    assert caught(mine) == {"readable", *CARDS}


def without_scripts(folder):
    for name in ("repro_bottleneck.py", "repro_reverse_readout.py"):
        (folder / name).unlink()
    with checkpoint_of(folder / PROBE) as saved:
        saved["activation"] = "gelu"


def test_a_foreign_ops_off_switch_that_does_nothing(foreign):
    without_scripts(foreign)
    rewrite(foreign / "model_v2.py", "torch.zeros_like(Bs)", "Bs")
    assert caught(foreign) == {"own_switch"}


def test_a_foreign_ops_off_switch_that_does_more(foreign):
    without_scripts(foreign)
    rewrite(
        foreign / "model_v2.py",
        "        loss = None",
        "        logits = logits + 9 * ops_off * logits\n        loss = None",
    )
    assert caught(foreign) == {"own_switch"}


def test_our_model_dropping_the_edit(mine, monkeypatch):
    honest = OperatorLM.forward
    monkeypatch.setattr(
        OperatorLM,
        "forward",
        lambda lm, ids, edit=None: honest(lm, ids, edit and (lambda r: edit(r) and r)),
    )
    assert caught(mine) == {"floor", "swap"}


def test_a_model_rigged_against_exact_zeros_is_exposed_by_the_controls(foreign):
    rigged = " + (Bs == 0).all() * torch.linspace(0, 30, self.cfg.vocab_size)"
    rewrite(foreign / "model_v2.py", LOGITS, LOGITS + rigged)
    result = refrozen(foreign, "--studies")
    ratio = result.rows["floor"]["measured"]
    assert result.code == 0 and ratio > 1000
    assert result.rows["cut-Bs_mean"]["measured"] < 10
    assert result.rows["dose-Bs_times_0.001"]["measured"] < 10
    assert "caution: zero_jump-cpu: the model is far worse at exactly zero" in result.out


def test_a_swapped_slice(mine):
    np.save(mine / "frozen.npy", markov_rows(10, 33, 99))
    failed = rehashed(mine).having("fail", "error")
    assert {"native", "ops_off", "ratio"} <= failed and not failed & CARDS


def test_a_slice_of_another_shape_or_vocabulary(mine):
    np.save(mine / "frozen.npy", markov_rows(9, 33, 0) + 1)
    result = rehashed(mine)
    assert result.having("fail") == {"frozen-rows", "frozen-ids"}
    assert result.having("error") >= {"native", "floor", "swap"}


def test_permuted_source_labels(mine):
    # Each source is the first one's text with more of its end replaced by a token that the probe
    # never names. The model is causal, so the rates fall from source to source on any CPU.
    with arrays_of(mine / "heldout.npz") as arrays:
        texts = np.stack([arrays["ids"][:8]] * 3)
        texts[1, :, -2:] = texts[2, :, -4:] = 66
        arrays["ids"] = texts.reshape(24, -1)
    with checkpoint_of(mine / "probe.pt") as saved:
        saved["model_state"]["output.bias"][66] = -50
    rehash(mine)
    decoding = open_bundle(mine).subject(slice="heldout").decode()
    rates = {source: round(decoding.of_source(source).top1, 3) for source in SOURCES}
    assert rates["alpha"] > rates["beta"] > rates["gamma"]
    with checkpoint_of(mine / "probe.pt") as saved:
        saved["card"]["per_source_top1"] = rates
    with arrays_of(mine / "heldout.npz") as arrays:
        arrays["sources"] = np.roll(arrays["sources"], 1)
    assert refrozen(mine).having("fail", "error") == CARDS


def test_held_out_rows_that_repeat(mine):
    with arrays_of(mine / "heldout.npz") as arrays:
        arrays["ids"] = np.concatenate([arrays["ids"]] * 2)
        arrays["src_id"] = np.concatenate([arrays["src_id"]] * 2)
    assert caught(mine) == {"heldout-distinct"}


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(("file", "key"), [("lm.pt", "lm_head.bias"), ("probe.pt", "output.bias")])
def test_a_weight_that_is_not_finite(mine, file, key, value):
    with checkpoint_of(mine / file) as saved:
        saved["model_state"][key][3] = value
    result = rehashed(mine)
    assert result.having("fail") == {"finite"} and file in result.rows["finite"]["detail"]
    assert "readable" in result.having("error")
    assert ("floor" in result.having("error")) == (file == "lm.pt")


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 1e30])
def test_ops_off_logits_that_are_not_finite_do_not_clear_the_floor(mine, monkeypatch, value):
    read = OperatorLM.read

    def exploding(lm, record, cut=None):
        return read(lm, record, cut) * (1 if record.Bs.any() else value)

    through_its_parts(monkeypatch)
    monkeypatch.setattr(OperatorLM, "read", exploding)
    result = rehashed(mine, "--studies")
    assert result.having("fail") == {"ops_off", "ratio", "floor"}
    assert result.having("error") == {"zero_jump", "cut-record_off"}
    assert result.rows["floor"]["measured"] is None


@pytest.mark.parametrize("sign", [1, -1])
def test_a_ledger_that_is_wrong_by_one_in_its_last_digit(mine, sign):
    wrong = {"top1-beta", "total-top1", "total-top5", "lm-step", "heldout-rows", "probe-inputs"}
    with ledger_of(mine) as ledger:
        for key in wrong:
            printed = Decimal(str(ledger["rows"][key]["printed"]))
            ledger["rows"][key]["printed"] = str(
                printed + sign * Decimal(1).scaleb(printed.as_tuple().exponent)
            )
    result = rehashed(mine)
    # A rate of 176/256 is 0.6875, which is rightly printed both as 0.687 and as 0.688.
    beta = result.rows["top1-beta"]
    halfway = {"top1-beta"} if beta["measured"] * 2000 % 2 == 1 else set()
    assert wrong - halfway <= result.having("fail", "error") <= wrong


@pytest.mark.parametrize(
    ("off_by", "failed"), [(0.9e-4, set()), (1.1e-4, {"native", "total-ce_bits"})]
)
def test_a_perplexity_just_inside_and_just_outside_its_slack(mine, off_by, failed):
    bundle = open_bundle(mine)
    native = bundle.subject(slice="frozen").score().perplexity
    bits = bundle.subject(slice="heldout").decode().ce_bits
    with ledger_of(mine) as ledger:
        ledger["rows"]["native"]["printed"] = f"{native * (1 + off_by):.8f}"
        ledger["rows"]["total-ce_bits"]["printed"] = f"{bits - off_by:.8f}"
    assert rehashed(mine).having("fail", "error") == failed


def test_a_card_that_overstates_one_source(foreign):
    with checkpoint_of(foreign / PROBE) as saved:
        saved["card"]["per_source_top1"]["dclm"] += 0.002
    assert caught(foreign) == {"card-dclm"}
