"""A claim is declared once, and everything else follows from that."""

import ast
import json
import re
import subprocess
import sys

import pytest

from cl33 import paths
from cl33.catalogue import built_in_claims, claim_or_default
from tests.support import ROOT, audit, checkpoint_of, cl33, ledger_of, rehash


def test_every_claim_says_what_it_claims_and_loads_no_torch():
    for claim in built_in_claims().values():
        assert claim.part and claim.label and claim.statement.endswith("."), claim.name
    script = (
        "import sys, cl33.catalogue as catalogue; catalogue.built_in_claims();"
        "assert not {'torch', 'pytest'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_the_claims_import_nothing_of_ours_but_the_api():
    for path in paths.CLAIMS.rglob("test_*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        assert {name for name in modules if name.startswith("cl33")} == {"cl33.api"}


def test_every_test_ends_in_an_assert_and_a_threshold_stands_in_its_name():
    for path in paths.CLAIMS.rglob("test_*.py"):
        tests = [one for one in ast.parse(path.read_bytes()).body if type(one) is ast.FunctionDef]
        for test in tests:
            assert isinstance(test.body[-1], ast.Assert), test.name
            limit = getattr(test.body[-1].test.comparators[0], "value", 0)
            spelt = re.sub(r"[.-]", "_", "1e-4" if limit == 1e-4 else str(limit))
            assert not limit or f"_{spelt}" in test.name


def test_a_bare_name_takes_after_the_claims_with_its_prefix():
    control, bottleneck, integrity, own = (
        claim_or_default(f"{prefix}.mine") for prefix in ("control", "bottleneck", "integrity", "a")
    )
    assert (control.kind, own.kind) == ("control", "measurement")
    assert bottleneck.core and bottleneck.excusable and not integrity.excusable and not own.core


def own_tests(tmp_path, source):
    (folder := tmp_path / "my_claims").mkdir()
    (folder / f"test_{tmp_path.name}.py").write_text(source, "utf-8")
    return folder


def test_the_docs_way_of_adding_a_claim_through_freeze_audit_and_gate(mine, tmp_path):
    section = (ROOT / "docs/own-claims.md").read_text("utf-8").partition("## A stated figure")[2]
    test, entry = re.findall(r"```(?:python|toml)\n(.*?)```", section, re.DOTALL)[:2]
    folder = own_tests(tmp_path, test)
    with (mine / "ledger.toml").open("a") as ledger:
        ledger.write(f"\n{entry}")
    assert "queries: left as it is: no test has the claim" in cl33("freeze", mine).out
    assert cl33("freeze", mine, folder).code == 0

    selection = (folder, "--device=cpu", "-k", "queries")
    result = audit(mine, *selection)
    row = result.rows["queries"]
    assert (result.code, row["verdict"], row["part"]) == (0, "pass", "Claim 1")
    assert row["statement"] in test and float(row["expected"]) == pytest.approx(
        row["measured"], 1e-3
    )

    (baseline := tmp_path / "baseline.json").write_text(json.dumps(result.report))
    assert audit(mine, *selection, "--baseline", baseline).code == 0
    with checkpoint_of(mine / "lm.pt") as saved:
        saved["model_state"]["readout.sharpness"] *= 30
    rehash(mine)
    result = audit(mine, *selection, "--baseline", baseline)
    assert result.code == 1 and "regression: " in result.rows["queries"]["detail"]


def test_a_users_declaration_decides_kind_core_and_excuses(mine, tmp_path):
    folder = own_tests(
        tmp_path,
        "from cl33.api import claim, measured\n"
        "@claim('mine.thing', kind='control', core=True, excusable=False)\n"
        "def test_thing(): assert measured(3) <= 2\n",
    )
    entry = {"claim": "mine.thing", "checkpoint": "lm", "slice": "frozen", "at_most": 9}
    with ledger_of(mine) as ledger:
        ledger["rows"]["thing"] = entry
    row = audit(mine, folder, "--device=cpu", "-m", "core and claim", "-k", "test_thing").rows[
        "thing"
    ]
    assert (row["kind"], row["verdict"], row["expected"]) == ("control", "fail", "≤ 2")
    with ledger_of(mine) as ledger:
        ledger["rows"]["thing"].update(on_miss="inconclusive", reason="r")
    result = audit(mine, folder, "-k", "test_thing")
    assert result.code != 0 and "mine.thing cannot carry on_miss" in result.out


@pytest.mark.parametrize(
    ("body", "verdict", "held_to"),
    [
        ("assert measured(subject.ratio('Bq_off')) < 1e3", "pass", "< 1000"),
        ("assert 1 <= measured(3.0) <= 2", "fail", "1 to 2"),
        ("assert measured(0.5) == pytest.approx(0.4, abs=0.2)", "pass", "0.2 to 0.6"),
        ("assert subject.ids.ndim == 2", "pass", ""),
        ("assert subject.ids.ndim == 3, 'it is flat'", "fail", ""),
    ],
)
def test_a_plain_assert_needs_no_entry_and_reaches_the_report(
    tiny, tmp_path, body, verdict, held_to
):
    source = "import pytest\nfrom cl33.api import claim, measured\n"
    source += "@claim('mine.thing', 'Mine', 'my figure', essential=True)\n"
    folder = own_tests(tmp_path, f"{source}def test_thing(subject):\n    'It is so.'\n    {body}\n")
    result = audit(tiny, folder, "--device=cpu", "-k", "test_thing")
    row, summary = result.rows["mine.thing"], result.report["summary"][-1]
    assert (row["verdict"], row["claimed"], row["label"]) == (verdict, held_to, "my figure")
    assert (summary["claim"], summary["statement"]) == ("Mine", "It is so")
    assert (summary["verdict"] == "holds") == (verdict == "pass") == (result.code == 0)
    assert result.report["needs"]["Mine"] == {"mine.thing": "my figure"}


def test_a_parametrised_claim_gets_a_result_for_each_parameter(mine, tmp_path):
    folder = own_tests(
        tmp_path,
        "from pytest import mark\n"
        "@mark.claim('mine.thing')\n@mark.parametrize('value', [1, -5], ids=['a[0]', 'b-c'])\n"
        "def test_thing(value, expected): expected.check(value)\n",
    )
    with ledger_of(mine) as ledger:
        ledger["rows"]["thing"] = {"claim": "mine.thing", "at_least": 1}
    result = audit(mine, folder, "-k", "test_thing")
    assert result.code == 1 and not result.report["problems"]
    assert (result.having("pass"), result.having("fail")) == ({"thing[a[0]]"}, {"thing[b-c]"})


def test_the_headline_claims_come_first(mine):
    ids = audit(mine, "--device=cpu", "--collect-only", "-q").out.splitlines()
    modules = list(dict.fromkeys(re.findall(r"test_(\w+)\.py::", "\n".join(ids))))
    assert modules[:3] == ["bottleneck", "transcript", "grid"] and "-floor-" in ids[0]


MEDDLING = """
import pytest, torch
from cl33.api import CLAIM_1, claim, measured

@claim("mine.meddles", CLAIM_1)
def test_meddles(subject):
    model, probe = subject.model, subject.probe
    undo = {change}
    figure = subject.score().perplexity
    {ending}
    assert measured(figure) > 0
"""
HOOK = "model.readout.register_forward_hook(lambda module, inputs, output: 0.5 * output)"


@pytest.mark.parametrize(
    ("change", "ending", "left"),
    [
        (HOOK, "undo.remove()", None),
        (HOOK, "", "a hook on model.readout"),
        ("model.lm_head.bias.data[:9].add_(5)", "", "model.lm_head.bias"),
        ("probe.output.bias.data[:9].add_(50)", "", "probe.output.bias"),
        ("torch.nn.modules.module.register_module_forward_hook(lambda *_: None)", "", "global"),
    ],
)
def test_a_users_claim_cannot_change_the_model_for_later_ones(tiny, tmp_path, change, ending, left):
    folder = own_tests(tmp_path, MEDDLING.format(change=change, ending=ending))
    first = (
        "def pytest_collection_finish(session): session.items.sort(key=lambda i: i.name[5] != 'm')"
    )
    (folder / "conftest.py").write_text(first)
    result = audit(tiny, folder, "--device=cpu", "-k", "meddles or native or total-top1")
    rows, code = result.rows, result.code
    assert rows["native"]["verdict"] == rows["total-top1"]["verdict"] == "pass"
    meddler = rows["mine.meddles"]
    if left:
        assert (code, meddler["verdict"]) == (1, "error") and left in meddler["detail"]
    else:
        assert code == 0 and meddler["measured"] > 1.1 * rows["native"]["measured"]
