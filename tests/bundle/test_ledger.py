import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cl33.api import AuditError
from cl33.bundle.ledger import published_release, read_ledger
from cl33.bundle.printed import printed_like, read_printed
from tests.support import audit


def ledger(tmp_path, body, claim="transcript.top1", encoding="utf-8", newline="\n"):
    path = tmp_path / "ledger.toml"
    path.write_text(f'[rows.mine]\nclaim = "{claim}"\n{body}\n', encoding, newline=newline)
    return read_ledger(path)


@pytest.mark.parametrize(
    ("body", "bounds"),
    [
        ('printed = "0.820"', (0.8195, 0.8205)),
        ("printed = 0.820", (0.8195, 0.8205)),
        ('printed = " .820 "', (0.8195, 0.8205)),
        ('printed = "82.0 %"', (0.8195, 0.8205)),
        ('printed = "18,552.6"', (18552.55, 18552.65)),
        ('printed = "18\u202f552.6"', (18552.55, 18552.65)),
        ("printed = 18_552.6", (18552.55, 18552.65)),
        ('printed = "270×"', (269.5, 270.5)),
        ('printed = "270 x"', (269.5, 270.5)),
        ('printed = "≈21,000"\ndigits = 2', (20500, 21500)),
        ('printed = "236.5M"', (236.45e6, 236.55e6)),
        ('printed = "1.19–1.22×"', (1.185, 1.225)),
        ('printed = "61"\nslack = "15%"\nreason = "r"', (51.85, 70.15)),
        ('at_least = "100×"', (100, float("inf"))),
        ("at_most = 1e-4", (-float("inf"), 1e-4)),
        ("between = [1, 2.5]", (1, 2.5)),
    ],
)
def test_a_figure_as_people_type_it(tmp_path, body, bounds):
    windows = ledger(tmp_path, body, encoding="utf-8-sig", newline="\r\n")
    assert windows.rows["mine"].range[:2] == pytest.approx(bounds, rel=1e-12)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('printd = "1"', "printd: unknown key"),
        ('printed = "0,820"', "not a finite figure"),
        ("printed = 18,552.6", "not valid TOML"),
        ("printed = 270×", "not valid TOML"),
        ("printed = nan", "not a finite figure"),
        ("at_least = -inf", "not a finite figure"),
        ("at_least = true", "must be a number"),
        ('printed = "1"\nat_least = 1', "only one of"),
        ("between = [2, 1]", "high to low"),
        ('printed = "1"\nslack = 0.1', "need a reason"),
        ('checkpoint = "typo"', "there is no"),
    ],
)
def test_a_mistake_names_its_entry(tmp_path, body, cause):
    with pytest.raises(AuditError, match=cause) as raised:
        ledger(tmp_path, body)
    assert "ledger.toml" in str(raised.value) and "rows.mine" in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("claim", ["integrity.slice", "bottleneck.no_bypass", "bottleneck.causal"])
def test_some_claims_cannot_be_excused(tiny, tmp_path, claim):
    ledger(tmp_path, 'at_most = 1\non_miss = "inconclusive"\nreason = "r"', claim)
    audit(tiny, "--ledger", tmp_path / "ledger.toml").assert_one_line("rows.mine", "cannot carry")


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "l.toml").write_text("format = 2\nnew_key = 1")
    with pytest.raises(AuditError, match=r"format 2.*upgrade"):
        read_ledger(tmp_path / "l.toml")


@given(st.floats(0, 1e9), st.integers(0, 4))
def test_a_value_lies_in_the_span_of_its_own_rounding(value, decimals):
    span = read_printed(f"{value:,.{decimals}f}")
    assert span.low <= value <= span.high
    assert span.high - span.low == pytest.approx(10**-decimals, rel=1e-2)


def test_the_pins_rebuild_the_releases_manifest_byte_for_byte():
    release = published_release()
    text = "".join(f"{pin.sha256}  {name}\n" for name, pin in release.files.items())
    assert hashlib.sha256(text.encode()).hexdigest() == release.manifest.sha256


@pytest.mark.parametrize(
    ("value", "example", "digits", "printed"),
    [
        (0.85149, "0.820", None, "0.851"),
        (9552.64, "18,552.6", None, "9,552.6"),
        (1312.4, "270×", None, "1,312×"),
        (14001, "13996", None, "14001"),
        (23456, "≈21,000", 2, "≈23,000"),
        (7.46e6, "236.5M", None, "7.5M"),
        (0.353, "40 %", None, "35 %"),
        (1.071, "1.19–1.22×", None, "1.07×"),
        (-0.26, "0.5", None, "-0.3"),
        (3.14e-5, "2.0e-4", None, "3.1e-5"),
    ],
)
def test_a_figure_is_restated_in_the_style_of_the_old_one(value, example, digits, printed):
    assert printed_like(value, example, digits) == printed
    assert read_printed(printed, digits).low <= value <= read_printed(printed, digits).high


@pytest.mark.parametrize(
    ("text", "low", "high"),
    [
        ("236–237M", 235.5e6, 237.5e6),
        ("236M - 237M", 235.5e6, 237.5e6),
        ("900k–1.2M", 899.5e3, 1.25e6),
        ("80–90%", 0.795, 0.905),
        ("80-90 %", 0.795, 0.905),
        ("1.19–1.22×", 1.185, 1.225),
    ],
)
def test_a_scale_applies_to_both_ends_of_a_range(text, low, high):
    assert read_printed(text)[1:] == pytest.approx((low, high))
