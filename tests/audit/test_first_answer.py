"""What a user gets before a whole audit has ended: verdicts on the way, a preview, Ctrl-C."""

import json

import pytest

from cl33.api import open_bundle
from cl33.measure.scoring import Scorer
from cl33.runtime.passes import Passes
from tests.support import audit, ledger_of


def test_claim_1_is_announced_before_any_other_cut_is_scored_and_ctrl_c_keeps_it(
    sound, monkeypatch
):
    nats = Scorer.nats

    def interrupted(scorer, rows, cuts):
        if "scan_pinned" in cuts:
            raise KeyboardInterrupt
        return nats(scorer, rows, cuts)

    monkeypatch.setattr(Scorer, "nats", interrupted)
    result = audit(sound, "--device=cpu")
    assert 0 < result.out.index("Claim 1 so far: PASS") < result.out.index("Claim 2 so far: PASS")
    assert result.code == 2 and result.having("pass") >= {"floor", "swap", "causal", "readable"}
    assert result.rows["eta_off"]["verdict"] == "error" and "could not measure" in result.out


def test_a_long_pass_shows_its_running_figure(tiny, monkeypatch):
    progress, bars = Passes.progress, []
    monkeypatch.setattr(
        Passes, "progress", lambda *given: bars.append(progress(*given)) or bars[-1]
    )
    bundle = open_bundle(tiny)
    perplexity = bundle.subject(slice="frozen").score().perplexity
    top1 = bundle.subject(slice="heldout").decode().top1
    assert [bar.postfix for bar in bars] == [
        f"native perplexity {perplexity:.4g}",
        f"top-1 {top1:.3f}",
    ]


def test_a_preview_judges_nothing_and_the_whole_run_reuses_its_rows(mine, tmp_path):
    with ledger_of(mine) as ledger:
        ledger["rows"]["ratio"].update(printed="270×", basis="paper")
    options = ("--device=cpu", f"--resume={tmp_path / 'sums'}")
    quick = audit(mine, "--quick", *options)
    assert quick.code == 0 and quick.having("reported") == quick.rows.keys() >= {
        "floor",
        "top1-beta",
    }
    assert all(row["interval"] for row in quick.rows.values())
    assert {one["verdict"] for one in quick.report["summary"]} == {"not settled"}
    assert "PREVIEW" in quick.out and "95 %" in quick.out and "stated 270×" in quick.out
    assert [one["rows"] for one in quick.report["slices"].values()] == [4, 6]
    resumed, whole = audit(mine, "-m", "core", *options), audit(mine, "-m", "core", "--device=cpu")
    assert sorted(map(len, resumed.report["resumed"].values())) == [4, 4, 6]
    for key in ("native", "ratio", "top1-beta", "total-ce_bits"):
        assert resumed.rows[key]["measured"] == pytest.approx(whole.rows[key]["measured"], rel=1e-5)

    for name, result in (("quick.json", quick), ("whole.json", whole)):
        (tmp_path / name).write_text(json.dumps(result.report))
    audit(mine, f"--baseline={tmp_path / 'quick.json'}").assert_one_line("cannot be a baseline")
    audit(mine, "--quick", f"--baseline={tmp_path / 'whole.json'}").assert_one_line(
        "cannot be gated"
    )
