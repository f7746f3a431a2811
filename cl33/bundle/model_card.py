"""Checks that a ledger's printed figures stand in the text files that it names as their source."""

import html
import re
import unicodedata

from cl33.bundle.files import read_text
from cl33.bundle.ledger import Ledger
from cl33.bundle.tree import Tree

MAX_CARD_BYTES = 1 << 20

# A source names a file by starting with it: "README.md" or "README.md, Claim 1".
_NAMED_FILE = re.compile(r"(?:\./)?([^,;:]+?\.(?:md|markdown|rst|txt|tex|html))(?![\w-])", re.I)
_NUMBER = re.compile(
    r"(?P<sign>-?)(?P<whole>\d[\d, ]*)?(?P<rest>\.\d+)?(?P<exponent>[eE][-+]?\d+)?"
)
_RANGE_DASH = re.compile(r"(?<=[\d×xXkMB%]) ?[–—-] ?")
_UNITS = {"×": "(?:×|[xX]|times|-?fold)", "M": "(?:M|million)", "B": "(?:B|billion)"}


def cited_figures(ledger: Ledger) -> dict[str, dict[str, str]]:
    """Maps each text file that a `source` names to its entries' keys and printed figures.

    A frozen figure was measured, not copied, so it is not looked for.
    """
    files: dict[str, dict[str, str]] = {}
    for key, entry in ledger.rows.items():
        named = _NAMED_FILE.match(entry.source.strip())
        if named and entry.printed is not None and entry.basis != "frozen":
            files.setdefault(named[1], {})[key] = entry.printed
    return files


def missing_figures(tree: Tree, name: str, figures: dict[str, str]) -> list[str]:
    """Lists those of `figures` that the verified file `name` does not state, each with its key."""
    text = _without_markup(read_text(tree.verified(name), MAX_CARD_BYTES))
    absent = {figure for figure in set(figures.values()) if not _pattern(figure).search(text)}
    return [f"{figure} (rows.{key})" for key, figure in figures.items() if figure in absent]


def _without_markup(text: str) -> str:
    """Drops what Markdown, HTML and LaTeX put inside a figure, as in `**270**&times;`."""
    text = re.sub(r"<!--(?:(?!<!--).)*?-->", " ", text, flags=re.S)
    text = re.sub(r"</?(?:b|i|em|strong|code)>", "", text)
    text = unicodedata.normalize("NFKC", html.unescape(text))
    text = text.replace("\\times", "×").replace("\\,", " ").replace("−", "-")
    return " ".join(re.sub(r"[*`${}\\]|(?<![^\W_])_+|_+(?![^\W_])", "", text).split())


def _pattern(figure: str) -> re.Pattern[str]:
    """Matches the same digits and unit as a whole number: "270×" is not in "1,270×" or "270.5×"."""
    ends = _RANGE_DASH.split(" ".join(figure.replace("−", "-").split()).lstrip("≈~ "), maxsplit=1)
    body = r" ?[×xkMB%]? ?(?:[–—-]+|to) ?".join(map(_one_figure, ends))
    return re.compile(rf"(?:(?<![\w.])|(?<=\dx))(?<!\d,)(?<![\s(|]-){body}")


def _one_figure(figure: str) -> str:
    figure = figure.lstrip("≈~+ ")
    number = _NUMBER.match(figure)
    assert number  # every part of the pattern is optional
    digits = re.sub(r"\D", "", number["whole"] or "")
    thousands = re.sub(r"(?<=\d)(?=(?:\d{3})+$)", "[, ]?", digits)
    decimals = re.escape((number["rest"] or "") + (number["exponent"] or ""))
    unit = figure[number.end() :].strip().lower().replace("x", "×")
    unit = unit.upper() if unit in ("m", "b") else unit
    # With no unit of its own, "24" may not be the start of "24M" or of the hash "24fe".
    after = f" ?{_UNITS.get(unit, unit)}" if unit else r"(?![.,]?\d|[^\W\dx])"
    return number["sign"] + thousands + decimals + after
