"""Finds printed figures in a text file, such as a model card, whatever its markup."""

import html
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from cl33.bundle.files import read_text

MAX_CARD_BYTES = 1 << 20

# The end of a URL is no file name.
_TEXT_FILE = re.compile(r"(?<![\w./:-])[\w./-]+\.(?:md|markdown|rst|txt|tex|html)(?![\w-])", re.I)
_NUMBER = re.compile(
    r"(?P<sign>-?)(?P<whole>\d[\d, ]*)?(?P<rest>\.\d+)?(?P<exponent>[eE][-+]?\d+)?"
)
_RANGE_DASH = re.compile(r"(?<=[\d×xXkMB%]) ?[–—-] ?")
_UNITS = {"×": "(?:×|[xX]|times|-?fold)", "M": "(?:M|million)", "B": "(?:B|billion)"}


def named_file(source: str) -> str | None:
    """Returns the first text file that a `source` names, as "README.md, Claim 1" does."""
    found = _TEXT_FILE.search(source)
    return found[0].removeprefix("./") if found else None


def absent_figures(path: Path, figures: Iterable[str]) -> set[str]:
    text = _without_markup(read_text(path, MAX_CARD_BYTES))
    return {figure for figure in set(figures) if not _pattern(figure).search(text)}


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
