"""A figure that a ledger copies from a text file must stand in that file."""

import pytest

from cl33.bundle.model_card import missing_figures
from cl33.bundle.tree import Tree


def stands_in(text, figure, folder):
    (folder / "README.md").write_bytes(text.encode())
    tree = Tree.as_it_stands(folder, ["README.md"])
    return not missing_figures(tree, "README.md", {"key": figure})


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
