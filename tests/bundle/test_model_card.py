"""A figure that a ledger copies from a text file must stand in that file."""

import pytest

from cl33.bundle.ledger import published_ledger
from cl33.bundle.model_card import absent_figures, named_file
from tests.support import audit, ledger_of, rehash


def stands_in(text, figure, folder):
    (folder / "README.md").write_bytes(text.encode())
    return not absent_figures(folder / "README.md", [figure])


@pytest.mark.parametrize(
    ("figure", "text"),
    [
        ("270×", "| chat | **270×** |"),
        ("270×", "\ufeffratio:\r\n**270**&times;"),
        ("270×", r"$270\times$"),
        ("270x", "a _270_-fold rise"),
        ("270×", "<td><b>270</b>\u00a0×</td>"),
        ("≈106×", "~106x"),
        ("18,552.6", "18552.6."),
        ("18552.6", "$18{,}552.6$"),
        ("18,552.6", "18\u202f552.6"),
        ("1.19–1.22×", "costs 1.19× to 1.22×"),
        ("1.19–1.22×", "1.19--1.22x"),
        ("236.5M", "236.5 million"),
        ("40%", "(40 %)"),
        ("24", "a 24x1025 slice"),
        ("1025", "a 24x1025-token slice"),
        ("2,048", "1,440→2,048→50,262"),
        ("0.860", "top-1 0.860, top-5"),
        ("22.33", "- 22.33×"),
        ("-0.5", "is −0.5"),
    ],
)
def test_markup_does_not_hide_a_figure(tmp_path, figure, text):
    assert stands_in(text, figure, tmp_path)


@pytest.mark.parametrize(
    ("figure", "text"),
    [
        ("270×", "999×"),
        ("270×", "999× on 270 rows"),
        ("270×", "999× <!-- was 270× -->"),
        ("270×", "1,270× or 1270× or 0.270×"),
        ("270×", "270.5×"),
        ("68.6", "168.6 and 68.61 and -68.6"),
        ("0.820", "0.82"),
        ("24", "sha 24fe, 24M, 24.5 and 24,000"),
        ("236.5M", "236.5B"),
        ("1.19–1.22×", "1.19–1.32×, not 1.22×"),
        ("-0.5", "0.5"),
    ],
)
def test_another_number_is_not_taken_for_it(tmp_path, figure, text):
    assert not stands_in(text, figure, tmp_path)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("README.md", "README.md"),
        ("./docs/card.rst, Claim 1", "docs/card.rst"),
        ("the table in `README.md`.", "README.md"),
        ("model card, Claim 1", None),
        ("https://example.org/paper.html", None),
    ],
)
def test_a_source_names_a_file(source, name):
    assert named_file(source) == name


def audit_card(folder, text, *arguments):
    if text:
        (folder / "README.md").write_text(text, "utf-8")
        rehash(folder)
    result = audit(folder, "-k", "figures-in", *arguments)
    return result, result.rows["figures-in-README.md"]


def test_a_card_that_contradicts_its_ledger_fails(mine):
    with ledger_of(mine) as ledger:
        ledger["rows"]["ratio"].update(printed="270×", basis="paper", source="README.md, Claim 1")
    result, row = audit_card(mine, None)
    assert (result.code, row["verdict"]) == (0, "reported") and "the manifest leaves out" in row[
        "caution"
    ]
    result, row = audit_card(mine, "The ratio is **999×**.")
    assert result.code == 1 and "README.md does not state 270× (rows.ratio)" in result.out
    result, row = audit_card(mine, "The ratio is **270×**.")
    assert (result.code, row["verdict"], row["caution"]) == (0, "pass", "")


def test_under_the_published_ledger_a_missing_figure_is_a_caution(mine):
    cited = [entry.printed for entry in published_ledger().rows.values() if entry.cited_file]
    card = "\n\n".join(cited)
    result, row = audit_card(mine, card.replace("270×", "999×"), "--ledger=published")
    assert (result.code, row["verdict"]) == (0, "reported") and len(cited) > 50
    assert "caution: figures-in-README.md-cpu: README.md does not state 270×" in result.out
    assert row["caution"].count("(rows.") == cited.count("270×")
