import re

import pytest

from tests.support import ROOT, audit, ledger_of, rehash, rewrite

CLAIMS = {"native", "ops_off", "ratio", "swap", "causal", "total-top1", "total-ce_bits"}


@pytest.fixture
def adapter(tmp_path):
    """The example in the docs, as it stands there."""
    page = (ROOT / "docs" / "adapters.md").read_text("utf-8")
    path = tmp_path / "adapter.py"
    path.write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    return path


def test_the_documented_adapter_gives_the_binders_figures(foreign, adapter):
    result = audit(foreign, "--trust-code", f"--adapter={adapter}", "-v")
    assert result.code == 0 and result.having("pass") >= CLAIMS
    assert result.rows["scan_pinned"]["verdict"] == "unmeasured"
    assert "the adapter adapter.py" in result.out


def test_an_adapter_named_in_the_ledger_is_code_like_any_other(foreign, adapter):
    adapter.rename(foreign / "adapter.py")
    with ledger_of(foreign) as ledger:
        ledger["adapter"] = "adapter.py"
    assert (
        "not listed" in audit(foreign, "--trust-code", "-k", "floor or swap").rows["swap"]["detail"]
    )
    rehash(foreign)
    assert "--trust-code" in audit(foreign, "-k", "swap").rows["swap"]["detail"]
    assert audit(foreign, "--trust-code", "-k", "ratio or swap").having("pass") >= {"ratio", "swap"}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("edit(self.lm.emit_operators(ids))", "self.lm.emit_operators(ids)", "edit"),
        ("Bs, Bq, Bk = edit(", "Bs, Bq, Bk = (lambda r: edit(r) and r)(", "our ops_off losses"),
        ("def load_model", "def make", "defines no load_model"),
        ("OpLMv2Config.from_dict", "OpLMv2Config.typo", "AttributeError"),
        ("return probe", "return lambda x: probe(x / 2)", "the probe's losses"),
    ],
)
def test_a_faulty_adapter_gives_way_to_the_script(foreign, adapter, old, new, cause):
    rewrite(adapter, old, new)
    figure, check = ("total-ce_bits", "record_only") if "probe" in old else ("ops_off", "swap")
    rows = audit(
        foreign,
        "--trust-code",
        f"--adapter={adapter}",
        "-k",
        f"foreign-{figure}- or foreign-{check}-",
    ).rows
    assert rows[figure]["verdict"] == "pass" and "script's own figure" in rows[figure]["caution"]
    assert rows[check]["verdict"] == "error" and cause in rows[check]["detail"]


def test_with_no_script_a_probe_that_reads_the_last_text_fails(foreign, adapter):
    (foreign / "repro_bottleneck.py").rename(foreign / "loading.py")
    (foreign / "repro_reverse_readout.py").rename(foreign / "probes.py")
    rewrite(foreign / "probes.py", "repro_bottleneck", "loading")
    rehash(foreign)
    rewrite(adapter, "repro_reverse_readout", "probes")
    rewrite(adapter, "Bs, Bq, Bk = edit(", "texts.append(ids)\n        Bs, Bq, Bk = edit(")
    rewrite(adapter, "class Adapter", "texts = []\n\n\nclass Adapter")
    rewrite(adapter, "return probe", "return lambda x: probe(x) + texts[-1].reshape(-1, 1)")
    result = audit(foreign, "--trust-code", f"--adapter={adapter}", "-k", "record_only")
    found = result.rows["record_only"]
    assert found["verdict"] == "fail" and "text last read" in found["detail"]
