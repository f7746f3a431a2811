import re
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from cl33.bundle.ledger import read_ledger
from cl33.errors import AuditError
from cl33.models.designs import OperatorLM
from tests.support import (
    CHAT,
    ROOT,
    audit,
    checkpoint_of,
    cl33,
    ledger_of,
    markov_rows,
    rewrite,
    through_its_parts,
)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_freezing_again_changes_nothing(mine):
    before = contents(mine)
    assert cl33("freeze", mine).code == 0 and contents(mine) == before


def test_freezing_moves_its_own_figures_and_keeps_every_edit(mine):
    with ledger_of(mine) as ledger:
        ledger["rows"]["floor"].update(at_least=1000, basis="frozen")
        ledger["rows"]["ratio"].update(printed="270", basis="paper")
    rewrite(mine / "ledger.toml", "[rows.native]\n", "# my note\n[rows.native]\n")
    before = read_ledger(mine / "ledger.toml").rows
    np.save(mine / "frozen.npy", markov_rows(10, 33, 99))
    result = cl33("freeze", mine)
    after = read_ledger(mine / "ledger.toml").rows
    assert f"native: {before['native'].printed} → {after['native'].printed}" in result.out
    assert (after["floor"], after["ratio"]) == (before["floor"], before["ratio"])
    assert "# my note" in (mine / "ledger.toml").read_text("utf-8")
    assert audit(mine).having("fail", "error") == {"floor", "ratio"}


def test_a_freeze_that_fails_writes_nothing(mine):
    with checkpoint_of(mine / "probe.pt") as saved:
        saved["model_state"]["output.bias"][0] = torch.nan
    before = contents(mine)
    cl33("freeze", mine).assert_one_line("probe.pt", "NaN")
    assert contents(mine) == before
    rewrite(mine / "ledger.toml", "at_least = 3", "at_lest = 3")
    before = contents(mine)
    cl33("freeze", mine).assert_one_line("rows.floor.at_lest")
    assert contents(mine) == before


def test_a_bundle_with_no_probe_is_audited_for_claim_1_and_says_so(mine):
    for name in ("probe.pt", "heldout.npz", "ledger.toml"):
        (mine / name).unlink()
    assert cl33("freeze", mine).code == 0
    result = audit(mine)
    assert (
        result.having("fail", "error") <= {"floor"}
        and "swap" in result.having("pass")
        and "has no probe" in result.out
    )
    assert not any(row["claim"].startswith("transcript") for row in result.rows.values())


def test_two_checkpoints_are_not_guessed_between(mine):
    (mine / "ledger.toml").unlink()
    (mine / "older.pt").write_bytes((mine / "lm.pt").read_bytes())
    cl33("freeze", mine).assert_one_line("lm.pt, older.pt", "--ckpt")
    assert cl33("freeze", mine, "--ckpt", "older.pt").code == 0


def test_any_claim_can_be_frozen_in_the_digits_of_its_unit(mine):
    keys = {"majority": r"0\.\d{4}", "unigram": r"\d\d\.\d\d", "bits_gained": r"-?\d\.\d{3}"}
    with ledger_of(mine) as ledger:
        for key in (*keys, "cut"):
            ledger["rows"][key]["basis"] = "frozen"
    assert "cut-Bs_mean: left as it is" in cl33("freeze", mine).out
    rows = read_ledger(mine / "ledger.toml").rows
    assert all(re.fullmatch(pattern, rows[key].printed) for key, pattern in keys.items())
    assert (
        audit(mine, "--device=cpu", "--studies", "-k", " or ".join(keys)).having("pass")
        == keys.keys()
    )


def test_freezing_a_folder_with_the_releases_names_says_that_the_paper_is_not_tested(mine):
    (mine / "lm.pt").rename(mine / CHAT)
    (mine / "ledger.toml").unlink()
    warning = "the paper's figures are NOT under test"
    assert warning in cl33("freeze", mine).out
    notes = audit(mine, "--device=cpu", "-k", "native").report["notes"]
    assert any(warning in note for note in notes)


def test_a_model_that_mixes_its_rows_is_left_unfrozen_with_the_reason(mine, monkeypatch):
    emit = OperatorLM.emit

    def mixing(lm, ids):
        record = emit(lm, ids)
        return record._replace(Bs=record.Bs + record.Bs.mean(0))

    through_its_parts(monkeypatch)
    monkeypatch.setattr(OperatorLM, "emit", mixing)
    assert re.search("total-top1: left as it is: .* depend on its batch", cl33("freeze", mine).out)
    batched, single = (audit(mine, "-k", "total-top1", f"--batch-rows={n}") for n in (8, 1))
    assert batched.having("error") == {"total-top1"} and not single.having("error")
    assert "--batch-rows 1" in batched.rows["total-top1"]["detail"]


def test_restating_rewrites_missed_figures_as_the_authors_and_no_threshold(mine):
    right = read_ledger(mine / "ledger.toml").rows
    with ledger_of(mine) as ledger:
        ledger["rows"]["floor"]["at_least"] = 1000
        ledger["rows"]["native"].update(printed="68.6", basis="paper")
        ledger["rows"]["ops_off"].update(basis="paper")
        quotient = {"claim": "arithmetic.ratio", "given": ["ops_off", "native"], "printed": "1.0×"}
        ledger["rows"]["quotient"] = quotient | {"basis": "arithmetic"}
    before = contents(mine)
    assert cl33("freeze", mine).code == 0 and contents(mine) == before
    out = cl33("freeze", mine, "--restate").out
    rows = read_ledger(mine / "ledger.toml").rows
    assert (
        f"native: 68.6 → {float(right['native'].printed):.1f}\n" in out and "quotient: 1.0×" in out
    )
    assert (rows["native"].basis, rows["ops_off"].basis) == ("ours", "paper")
    assert audit(mine, "--device=cpu").having("fail", "error") == {"floor"}


def test_a_revision_of_the_release_is_restated_from_the_published_ledger(release, tmp_path):
    folder = shutil.copytree(release("research"), tmp_path / "revision")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cl33.text.windows.wikitext_slice", Mock(side_effect=AuditError("offline")))
        result = cl33("freeze", folder, "--restate", "--trust-code")
    assert "chat-frozen-ratio: 270× → " in result.out, result.err
    assert "chat-wikitext-ratio: left as it is" in result.out
    result = audit(folder, "--trust-code", "--device=cpu", "-m", "core")
    assert result.having("fail", "error") <= {"chat-frozen", "readable"}  # These are thresholds.
    assert "stated " in result.out and not re.search(r"paper \d", result.out)


def test_a_ledger_that_takes_everything_from_the_hub_needs_no_manifest(tmp_path):
    folder = shutil.copytree(ROOT / "examples/gpt2", tmp_path / "gpt2")
    (folder / "SHA256SUMS").touch()  # An earlier release wrote this.
    assert cl33("freeze", folder).code == 0 and list(contents(folder)) == ["ledger.toml"]
    assert "29.94 ±0.1%" in cl33("claims", "--bundle", folder).out
    (folder / "stray.npy").write_bytes(b"1")
    cl33("claims", "--bundle", folder).assert_one_line("SHA256SUMS", "missing")
