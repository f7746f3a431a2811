"""A user's claims, written in any of the ways that pytest allows."""

import re
import textwrap

import pytest

from tests.support import audit, cl33, ledger_of

FORMS = """
@pytest.fixture
def broken_teardown():
    yield
    raise ValueError("in teardown")

class TestInAClass:
    @claim("mine.method")
    def test_method(self, subject): assert measured(subject.ratio("Bq_off")) >= 1e6

    @claim("mine.static")
    @staticmethod
    def test_static(): assert measured(3) >= 1e6

    @staticmethod
    @claim("mine.static_outside")
    def test_static_outside(): assert measured(3) >= 1

@pytest.mark.xfail
@claim("mine.marked_miss")
def test_marked_miss(): assert measured(3) >= 1e6

@pytest.mark.xfail
@claim("mine.marked_crash")
def test_marked_crash(): assert 1 / 0

@pytest.mark.xfail
@claim("mine.marked_nan")
def test_marked_nan(): assert measured(float("nan")) >= 1

@pytest.mark.xfail
@claim("mine.marked_pass")
def test_marked_pass(): assert measured(3) >= 1

@pytest.mark.xfail(strict=True)
@claim("mine.strictly_marked_pass")
def test_strictly_marked_pass(): assert measured(3) >= 1

@pytest.mark.skip
@claim("mine.skipped")
def test_skipped(): assert measured(3) >= 1

@claim("mine.teardown")
def test_teardown(broken_teardown): assert measured(3) >= 1
"""


def written(tmp_path, source, name="test_mine.py"):
    (folder := tmp_path / tmp_path.name).mkdir(exist_ok=True)
    head = "import pytest, torch\nfrom cl33.api import claim, measured\n"
    (folder / name).write_text(head + textwrap.dedent(source))
    return folder


def test_each_form_has_the_outcome_that_pytest_gives_it(tiny, tmp_path):
    result = audit(tiny, written(tmp_path, FORMS), "--device=cpu", "-k", "test_mine")
    claims = {one["claim"]: one["verdict"] for one in result.report["summary"]}
    found = {key[5:]: (row["verdict"], claims[key]) for key, row in result.rows.items()}
    assert found == {
        "method": ("fail", "does not hold"),
        "static": ("fail", "does not hold"),
        "static_outside": ("pass", "holds"),
        "marked_miss": ("not-replicated", "does not hold"),
        "marked_crash": ("error", "not settled"),
        "marked_nan": ("fail", "not settled"),
        "marked_pass": ("pass", "holds"),
        "strictly_marked_pass": ("fail", "not settled"),
        "skipped": ("error", "not settled"),
        "teardown": ("error", "not settled"),
    }
    assert result.rows["mine.static"]["measured"] == 3
    assert re.search(r"4 failed, 2 passed, .*1 xfailed, 1 xpassed, 3 errors", result.out)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("@claim('mine.lost')\ndef lost(): assert 0", "test_mine.py"),
        ("@claim('mine.lost')\ndef test_a(): assert 0\ndef test_a(): assert 1", "test_mine.py"),
        ("class Mine:\n @claim('mine.lost')\n def test_a(self): assert 0", "test_mine.py"),
        ("@claim('mine.lost')\ndef test_a(): assert 0", "lost.py"),
    ],
)
def test_a_claim_that_pytest_would_not_collect_is_an_error(tiny, tmp_path, source, name):
    result = audit(tiny, written(tmp_path, source, name), "-k", "floor")
    assert result.code == 2 and "does not collect" in result.report["problems"][0]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_failing_tests_id_runs_it_again(mine, tmp_path, monkeypatch, workers):
    folder = written(tmp_path, "@claim('mine.low')\ndef test_low(subject): assert measured(1) > 2")
    with ledger_of(mine) as ledger:
        ledger["rows"]["native"]["printed"] = "1.5"
    monkeypatch.chdir(mine)
    out = audit(mine, folder, "--device=cpu", "-k", "test_low or native", "-n", workers).out
    ids = re.findall(r"(?m)^FAILED (\S+)", out)
    assert [list(audit(mine, one).rows) for one in ids] == [["native"], ["mine.low"]]


def test_each_call_measures_and_leaves_nothing_for_resume(tiny, tmp_path):
    source = """
    @claim("mine.patched")
    def test_patched(subject, bundle, monkeypatch):
        before = subject.score().perplexity
        monkeypatch.setattr(torch.nn.GELU, "forward", lambda self, x: x * 0)
        assert bundle.subject(slice="frozen").score().perplexity == subject.score().perplexity
        assert subject.decode().top1 >= 0
        assert measured(subject.score().perplexity / before) > 1.1
    """
    options = ("--device=cpu", f"--resume={tmp_path / 'sums'}")
    assert audit(tiny, written(tmp_path, source), "-k", "patched", *options).code == 0
    assert not (tmp_path / "sums").exists()
    assert audit(tiny, tmp_path / tmp_path.name, "-k", "patched or native", *options).code == 0


def test_a_wide_fixture_and_a_test_that_is_no_claim_measure_afresh_too(tiny, tmp_path):
    source = """
    def dead_over_intact(bundle):
        subject = bundle.subject(slice="frozen")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.nn.GELU, "forward", lambda self, x: x * 0)
            dead = subject.score().perplexity
        return dead / subject.score().perplexity

    @pytest.fixture(scope="module")
    def ratio(bundle): return dead_over_intact(bundle)

    def test_plain(bundle):
        assert dead_over_intact(bundle) > 1.1
        bundle.subject().model.forward = None

    @claim("mine.wide")
    def test_wide(ratio): assert measured(ratio) > 1.1
    """
    options = ("--device=cpu", f"--resume={tmp_path / 'sums'}")
    result = audit(tiny, written(tmp_path, source), "-k", "test_plain or test_wide", *options)
    assert result.code == 0 and "2 passed" in result.out and not (tmp_path / "sums").exists()


def test_the_last_line_says_why_a_run_exits_0_without_a_pass(tiny, sound):
    for result in (audit(tiny, "-m", "core"), audit(sound, "-k", "floor")):
        assert result.code == 0 and "--strict" in result.out.splitlines()[-2]


def test_the_environment_cannot_take_tests_from_freeze(mine, monkeypatch):
    with ledger_of(mine) as ledger:
        before, ledger["rows"]["native"]["printed"] = ledger["rows"]["native"]["printed"], "1.5"
    monkeypatch.setenv("PYTEST_ADDOPTS", "-k nothing")
    assert f"native: 1.5 → {before}" in cl33("freeze", mine).out


def test_an_entry_that_a_conftest_takes_away_stops_freeze(mine, tmp_path):
    folder = written(
        tmp_path, "def pytest_collection_modifyitems(items): del items[0]", "conftest.py"
    )
    cl33("freeze", mine, folder).assert_one_line("its test did not run")
