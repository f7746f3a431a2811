"""A figure that a ledger copies from a text file must stand in that file."""

import pytest

from cl33.bundle.ledger import published_ledger
from cl33.bundle.model_card import look_for, named_file, read_places
from tests.support import audit, ledger_of, rehash


def stands_in(text, figure, folder, source="README.md", label=""):
    (folder / "README.md").write_bytes(text.encode())
    return not look_for(figure, source, label, read_places(folder / "README.md"))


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
        ("3.007", "-3.007"),
        ("3.007", "3.007% or 3.007 million"),
        ("3.007", "~~3.007~~ <del>3.007</del> 2.9"),
        ("3.007", "|a|\n|-|\n|2.9 (was 3.007)|"),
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


CARD = """
# A model
It is 270× worse, and has a top-1 of 0.9.
## Claim 1
### Frozen
| Model | Native PPL | Ops-off | Ratio |
|---|---|---|---|
| chat | 68.6 | 18,552.6 | **270×** |
| chat, old | 61.0 | 6,500 | 106× |

Unlike the old one's 12.9.
## Claim 10
Source | Top-1
--- | ---
dclm | 0.842
stack_edu | 0.916
C | 0.6
C++ | 0.7

| Model | Ratio |
|---|---|
| chat | 314× |
## Training
It took 12.9 hours, or 61.5.
"""


@pytest.mark.parametrize(
    ("figure", "place", "label", "found"),
    [
        ("68.6", "Claim 1, chat, Native PPL", "", True),
        ("68.6", "claim 1, Frozen, native ppl, chat", "", True),
        ("68.6", "Claim 1, chat, native", "", False),
        ("0.7", "C++, Top-1", "", True),
        ("0.7", "C, Top-1", "", False),
        ("68.6", "Claim 1, chat, Ops-off", "", False),
        ("61.0", "Claim 1, chat, Native PPL", "", False),
        ("61.0", "Claim 1, chat old", "", True),
        ("61.5", "Claim 1", "", False),
        ("0.842", "Claim 1", "", False),
        ("270×", "Claim 1, chat, Ratio", "", True),
        ("270×", "chat, Ratio", "", False),  # A second table has another figure in that cell.
        ("270×", "A model; Claim 1", "", True),
        ("270×", "Claim 1; Claim 10", "", False),
        ("12.9", "Claim 1", "", True),
        ("12.9", "Claim 1", "native", False),
        ("0.916", "Claim 10", "stack edu", True),
        ("0.916", "Claim 10", "dclm", False),
        ("61.5", "no such heading", "", False),
    ],
)
def test_a_figure_counts_only_where_it_is_cited(tmp_path, figure, place, label, found):
    assert stands_in(CARD, figure, tmp_path, f"README.md, {place}", label) == found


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
    result, row = audit_card(mine, "# Claim 1\n\n270×\n\n|Ratio|\n|-|\n|**999×**|")
    assert result.code == 1 and "README.md does not state 270× (rows.ratio: " in result.out
    result, row = audit_card(mine, "# Claim 1\n\nThe ratio is **270×**.")
    assert (result.code, row["verdict"], row["caution"]) == (0, "pass", "")
    result, row = audit_card(mine, "The ratio is **270×**.")
    assert result.code == 1 and "it has no place Claim 1" in row["detail"]


def test_under_the_published_ledger_a_missing_figure_is_a_caution(mine):
    cited = [entry.printed for entry in published_ledger().rows.values() if entry.cited_file]
    headings = ("Claim 1", "Claim 2", "Contents", "Training data statement")
    card = "".join(f"# {heading}\n\n" + "\n\n".join([*cited, ""]) for heading in headings)
    result, row = audit_card(mine, card.replace("270×", "999×"), "--ledger=published")
    assert (result.code, row["verdict"]) == (0, "reported") and len(cited) > 50
    assert "caution: figures-in-README.md-cpu: README.md does not state 270×" in result.out
    assert row["caution"].count("(rows.") == cited.count("270×")
