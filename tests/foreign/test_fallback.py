"""Our path is used only where it is proved. Elsewhere the figures are the script's own."""

import re
import runpy
import sys
from contextlib import chdir
from unittest.mock import patch

import numpy as np
import pytest
import torch

from cl33.api import AuditError
from cl33.bundle.slices import Slice
from cl33.errors import ScriptFault
from cl33.foreign.search import binder
from cl33.foreign.witness import script as scripts
from cl33.foreign.witness.code import Code
from tests.audit.test_own_claims import written
from tests.foreign.stand_ins import edited, subjects
from tests.foreign.test_scripts import HEAD, MODEL, READOUT, SCRIPT
from tests.support import CHAT, FROZEN, HELDOUT, audit, ledger_of

SCORE, PREDICT = "    native, off =", "probe(features(model, row[None]))[0]"


@pytest.fixture
def printed(foreign, capsys):
    """Runs a script with no part of cl33, and returns the decimals in its output."""

    def run(script, *arguments):
        arguments = arguments or (
            ["--heldout", HELDOUT] if script == READOUT else ["--ckpt", CHAT, "--slice", FROZEN]
        )
        with (
            chdir(foreign),
            patch.multiple(
                sys,
                argv=[script, *arguments],
                path=[str(foreign), *sys.path],
                dont_write_bytecode=True,
            ),
        ):
            runpy.run_path(script, run_name="__main__")
        for path in foreign.glob("*.py"):
            sys.modules.pop(path.stem, None)
        return [
            float(one) for one in re.findall(r"\d+\.\d+", capsys.readouterr().out.replace(",", ""))
        ]

    return run


@pytest.fixture
def no_search(monkeypatch):
    monkeypatch.setattr(binder, "Search", lambda *_: 1 / 0)


def test_with_no_search_the_figures_are_judged_and_the_other_checks_are_errors(foreign, no_search):
    result = audit(foreign, "--trust-code", "-m", "core")
    judged = {"native", "ops_off", "floor", "causal", "readable", "total-top1", "total-ce_bits"}
    assert result.having("pass", "not-replicated") >= judged | {"probe-inputs"}
    assert not result.having("fail")
    assert result.having("error") == {"swap", "own_switch", "record_only"}
    assert "docs/adapters.md" in result.rows["swap"]["detail"]
    assert "the script's own figure" in result.rows["floor"]["caution"]
    assert "will NOT measure the swap test" in result.err and len(result.report["witness"]) == 2


def test_in_a_users_test_a_script_that_stands_in_runs_for_each_call(foreign, no_search, tmp_path):
    source = """
    @claim("mine.patched")
    def test_patched(subject, monkeypatch):
        before = subject.score().perplexity
        monkeypatch.setattr(torch.nn.GELU, "forward", lambda self, x: x * 0)
        assert measured(abs(subject.score().perplexity / before - 1)) > 0.001
    """
    result = audit(foreign, "--trust-code", written(tmp_path, source), "-k", "patched")
    assert result.having("pass") == {"mine.patched"}


def test_witness_runs_the_scripts_whole_and_compares_them_with_us(release):
    selected = "author-native or author-dclm or agrees or test_native_perplexity"
    rows = audit(
        release("research"), "--trust-code", "--witness", "-m", "core", "-k", selected
    ).rows
    assert rows["author-native_ppl"]["measured"] == pytest.approx(
        rows["chat-frozen-native"]["measured"]
    )
    assert (
        rows["author-bottleneck-agrees"]["verdict"]
        == rows["author-transcript-agrees"]["verdict"]
        == "pass"
    )


def test_with_no_search_a_leak_from_later_tokens_is_found(foreign, no_search):
    assert edited(foreign, (MODEL, ".triu(1)", ".triu(2)"))[0].future_leak() > 1e-3


def test_with_no_search_causality_takes_one_run_of_the_script(foreign, no_search):
    subject = subjects(foreign)[0]
    subject.require_assumptions()
    with patch.object(scripts, "follow", wraps=scripts.follow) as follow:
        assert subject.future_leak() <= 1e-4 and follow.call_count == 1


def test_a_switch_that_hides_a_bypass_fails_the_floor_and_the_swap_test(foreign):
    successors = "F.one_hot((5 * idx[..., None] + 1 + 17 * torch.arange(3)) % 96, 101).sum(2)"
    around = f"(0 if ops_off else 9) * {successors}"
    edited(foreign, (MODEL, HEAD, f"{HEAD} + {around}"))
    result = audit(foreign, "--trust-code", "--device=cpu", "-k", "floor or swap or own_switch")
    assert result.having("fail") == {"floor", "swap", "own_switch"}
    floor, theirs = result.rows["floor"], re.search(r"gives ([\d.]+)×", result.out)
    assert "with Bs zeroed" in floor["caution"] and floor["measured"] < 0.5 * float(theirs[1])


@pytest.mark.parametrize(
    "edit",
    [
        (SCRIPT, SCORE, "    model.s0.data += rows.sum() % 97 / 97\n" + SCORE),
        (SCRIPT, SCORE, "    model.s0.data += len(rows) > 4\n" + SCORE),
    ],
)
def test_what_a_script_takes_from_its_data_is_not_kept_in_our_copy(foreign, printed, edit):
    subject = edited(foreign, edit)[0]
    assert [subject.score().perplexity, subject.ratio("ops_off")] == pytest.approx(
        printed(SCRIPT)[::2], rel=1e-5
    )
    with pytest.raises(AuditError, match=r"cannot bind.*nats from those of"):
        subject.bypass()


@pytest.mark.parametrize(
    ("new", "hint"), [("Bs = 0 * Bs + 0.1", "gives"), ("Bq = 0 * Bq", "Bq"), ("pass", "nothing")]
)
def test_an_ops_off_that_is_not_bs_at_zero_fails_that_check(foreign, printed, new, hint):
    truth = subjects(foreign)[0].ratio("ops_off")
    subject = edited(foreign, (MODEL, "Bs = torch.zeros_like(Bs)", new))[0]
    ratio = subject.ratio("ops_off")
    assert ratio == pytest.approx(truth) and subject.bypass() == 0
    assert ratio.caution.endswith(f"gives {printed(SCRIPT)[2]:.4g}×")
    assert subject.switch_gap() > 1e-2 and subject.switch_gap().worst.endswith(hint)


def test_labels_and_not_the_lower_loss_say_which_pass_is_native(foreign, printed):
    subject = edited(foreign, (MODEL, "if ops_off:", "if not ops_off:"))[0]
    assert 1 > subject.ratio("ops_off") == pytest.approx(printed(SCRIPT)[2], rel=1e-4)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ((SCRIPT, "{off / native:", "{absent:"), "crashes: NameError"),
        ((SCRIPT, "rows.split(1)", "rows[:6].split(1)"), "skips rows.* 192 of the 256"),
        ((SCRIPT, "sum(losses) / len(losses)", "max(losses)"), "prints another figure"),
        ((SCRIPT, "{off / native:", "{100 * off / native:"), "its ratio is"),
        ((READOUT, "{top1:.6f}", "{top1 + 0.011:.6f}"), "its top-1 on all sources"),
    ],
)
def test_a_faulty_script_is_a_failure_that_says_so(foreign, monkeypatch, edit, cause):
    monkeypatch.setattr(scripts, "SMALL_SLICE", 0)
    frozen, heldout = edited(foreign, edit)
    with pytest.raises(ScriptFault, match=cause):
        heldout.decode() if edit[0] == READOUT else frozen.score()


def test_a_crash_fails_but_a_missing_package_is_an_error(foreign):
    for line, verdict in (("1 / 0", "fail"), ("import absent", "error")):
        edited(foreign, (SCRIPT, "import math", f"import math\n{line}"))
        assert (
            audit(foreign, "--trust-code", "-k", "test_ops_off_raises").rows["floor"]["verdict"]
            == verdict
        )


def test_a_large_slice_is_proved_on_one_batch_of_whole_rows(foreign, monkeypatch):
    monkeypatch.setattr(scripts, "SMALL_SLICE", 0)
    frozen, heldout = edited(foreign, (SCRIPT, "rows.split(1)", "rows.split(2)"))
    assert not frozen.score().caution and not heldout.decode().caution
    assert "on 2 of the rows" in frozen.weights.evidence[2]
    assert not any(
        frozen.weights.script(one is heldout).finished(one.slice) for one in (frozen, heldout)
    )


def test_the_rows_of_a_proof_are_not_scored_again(foreign, monkeypatch):
    monkeypatch.setattr(scripts, "SMALL_SLICE", 0)
    frozen, heldout = edited(foreign, (SCRIPT, "rows.split(1)", "rows.split(2)"))
    frozen.require_assumptions(), heldout.require_assumptions(of_probe=True)
    runner, rows = frozen.model.runner, []

    def counting(run):
        return lambda ids, *watcher: rows.extend(ids) or run(ids, *watcher)

    for name in ("logits", "watched"):
        monkeypatch.setattr(runner, name, counting(getattr(runner, name)))
    ratio = frozen.ratio("ops_off")
    assert len(rows) == 2 * (len(frozen.ids) - 2)
    assert ratio == pytest.approx(frozen.ratio(lambda one: one._replace(Bs=0 * one.Bs)), 1e-6)
    rows.clear()
    heldout.decode()
    assert 0 < len(rows) < len(heldout.ids)


def test_a_random_model_gets_no_verdict_on_its_structure(foreign):
    subject = edited(foreign, (MODEL, HEAD, f"F.dropout({HEAD}, 0.1)"))[0]
    with pytest.raises(AuditError, match="not repeatable"):
        subject.future_leak()


@pytest.mark.parametrize(
    ("edit", "is_refuted"),
    [
        ((READOUT, PREDICT, PREDICT + " + 3 * F.one_hot(row, 101)"), True),
        ((READOUT, "self.fc1(x)", "self.fc1(x - x.mean(-2, True))"), True),
        ((READOUT, "self.fc1(x)", "self.fc1(x + 0.01 * (x.roll(1, -2) + x.roll(-1, -2)))"), True),
        ((READOUT, PREDICT, PREDICT + " + torch.bincount(ids.flatten(), minlength=101)"), False),
    ],
)
def test_a_probe_that_sees_more_than_one_record_never_passes_that_check(
    foreign, printed, edit, is_refuted
):
    heldout = edited(foreign, edit)[1]
    if is_refuted:
        assert heldout.probe_side_channel() > 1e-4
        with pytest.raises(AuditError, match="other than the record alone"):
            heldout.decode()
        return
    found = heldout.decode()
    assert [found.top1, found.top5, found.ce_bits] == pytest.approx(printed(READOUT)[-3:], abs=1e-5)
    with pytest.raises(AuditError, match="cannot bind"):
        heldout.probe_side_channel()


def test_a_probe_may_not_read_what_a_quantiser_discards(foreign):
    emitted = "self.emit_operators(idx)\n"
    snap = "    def snap(self, ops):\n        return [(8 * B).round() / 8 for B in ops]\n\n"
    quantiser = snap + "    def scan("
    heldout = edited(
        foreign,
        (MODEL, emitted, "self.snap(self.emit_operators(idx))\n"),
        (MODEL, "    def scan(", quantiser),
    )[1]
    assert heldout.decode().caution
    with pytest.raises(AuditError, match="the record discards"):
        heldout.probe_side_channel()


@pytest.mark.parametrize("has_mode", [True, False])
def test_wikitext_is_scored_as_the_script_cuts_it_and_held_to_5_percent(foreign, printed, has_mode):
    windows = (
        "np.load(args.slice) if args.slice else (np.arange(900) ** 2 % 89).reshape(-1, 30)[:5]"
    )
    edited(
        foreign,
        (SCRIPT, '"--slice", required=True', '"--slice"'),
        (SCRIPT, "np.load(args.slice)", f"({windows})"),
    )
    native = printed(SCRIPT, "--ckpt", CHAT)[0]
    if not has_mode:
        edited(foreign, (SCRIPT, '"--slice"', '"--slice", required=True'))
    with ledger_of(foreign) as ledger:
        dataset = {
            "repository": "a/b",
            "revision": "c",
            "file": "d",
            "tokens": 1,
            "sha256": "0" * 64,
        }
        ledger["slices"]["wiki"] = {"wikitext": dataset}
        for key, factor in (("near", 1.04), ("far", 1.1)):
            entry = {
                "claim": "bottleneck.native_ppl",
                "slice": "wiki",
                "printed": f"≈{native * factor:.2f}",
            }
            allowance = {"slack": 0.15, "on_miss": "inconclusive", "reason": "no protocol"}
            ledger["rows"][f"wiki-{key}"] = (
                entry | allowance | {"checkpoint": next(iter(ledger["checkpoints"]))}
            )
    ours = Slice("ours", (np.arange(900, dtype=np.int32) ** 2 % 89).reshape(-1, 30)[:5])
    with patch("cl33.text.windows.wikitext_slice", return_value=ours):
        rows = audit(foreign, "--trust-code", "-k", "wiki-").rows
    assert rows["wiki-near"]["measured"] == pytest.approx(native, rel=1e-5)
    assert [rows[key]["verdict"] for key in ("wiki-near", "wiki-far")] == [
        "pass",
        "fail" if has_mode else "pass",
    ]
    assert ("our protocol" in rows["wiki-near"]["caution"]) != has_mode


@pytest.mark.filterwarnings("ignore:CUDA is not available")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_foreign_code_sees_only_the_chosen_device_and_no_autocast_there(foreign, device):
    code = Code(subjects(foreign)[0].weights.source.tree, True, torch.device(device))
    with patch("torch.cuda.device"), patch("torch.cuda.is_available", lambda: True), code.active():
        assert torch.cuda.is_available() == (device == "cuda")
        with torch.autocast("cuda", torch.float16):
            assert not torch.is_autocast_enabled("cuda")
