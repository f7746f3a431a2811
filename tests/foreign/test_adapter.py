import re

import pytest

from tests.support import ROOT, audit, ledger_of, rehash, rewrite

CLAIMS = {"native", "ops_off", "floor", "swap", "causal", "total-top1", "total-ce_bits"}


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
    assert audit(foreign, "--trust-code", "-k", "floor or swap").having("pass") >= {"floor", "swap"}


@pytest.mark.parametrize(
    ("old", "new", "row", "verdict", "cause"),
    [
        (
            "edit(self.lm.emit_operators(ids))",
            "self.lm.emit_operators(ids)",
            "floor",
            "error",
            "edit",
        ),
        ("Bs, Bq, Bk = edit(", "Bs, Bq, Bk = (lambda r: edit(r) and r)(", "floor", "fail", "below"),
        ("def load_model", "def make", "floor", "error", "defines no load_model"),
        ("OpLMv2Config.from_dict", "OpLMv2Config.typo", "floor", "error", "AttributeError"),
        (
            "Bs, Bq, Bk = edit(",
            "probe_input.append(ids)\n        Bs, Bq, Bk = edit(",
            "record_only",
            "fail",
            "text last read",
        ),
    ],
)
def test_a_faulty_adapter_is_never_a_pass(foreign, adapter, old, new, row, verdict, cause):
    rewrite(adapter, old, new)
    if row == "record_only":
        rewrite(adapter, "class Adapter", "probe_input = []\n\n\nclass Adapter")
        rewrite(
            adapter, "return probe", "return lambda x: probe(x) + probe_input[-1].reshape(-1, 1)"
        )
    found = audit(foreign, "--trust-code", f"--adapter={adapter}", "-k", f"foreign-{row}-").rows[
        row
    ]
    assert found["verdict"] == verdict and cause in found["detail"]
