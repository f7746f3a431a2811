"""Finds a printed figure where a ledger's `source` says that it stands in a model card."""

import html
import re
import unicodedata
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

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


class Place(NamedTuple):
    """A paragraph, or a table's cell with its column's header and the other cells of its row."""

    text: str
    headings: tuple[str, ...]
    column: str = ""
    row: tuple[str, ...] = ()
    line: int = 0


def read_places(path: Path) -> list[Place]:
    text = re.sub(r"<!--(?:(?!<!--).)*?-->", "", read_text(path, MAX_CARD_BYTES), flags=re.S)
    places, headings, header, cells = [], dict[str, str](), list[str](), list[str]()
    tokens = MarkdownIt("commonmark").enable("table").parse(text)
    for opening, token in zip([None, *tokens], tokens, strict=False):
        content, tag = _without_markup(token.content), opening.tag if opening else ""
        if token.type == "tr_open":
            line, cells = (token.map or [0])[0], []
        elif token.type == "inline" and tag in ("th", "td"):
            cells.append(content)
        elif token.type == "thead_close":
            header = cells
        elif token.type == "tr_close":
            for index, cell in enumerate(cells):
                column = "" if tag == "th" else header[index]
                others = (*cells[:index], *cells[index + 1 :]) if column else ()
                places.append(Place(cell, (*headings.values(),), column, others, line))
        elif content:
            if token.type == "inline" and re.fullmatch(r"h\d", tag):
                headings = {level: one for level, one in headings.items() if level < tag}
                headings[tag] = content
            places.append(Place(content, (*headings.values(),)))
    return places


def look_for(figure: str, source: str, label: str, places: list[Place]) -> tuple[bool, list[str]]:
    """Returns whether the figure stands at every place cited, and the names that the card lacks.

    After the file's name, a `source` narrows a place down by headings, rows and columns, with
    commas between them and a semicolon before a further place. If it names no row, the cells whose
    row or column matches the regex `label` must hold the figure, provided that there are any.
    """
    found, unknown, pattern = True, [], _pattern(figure)
    for cited in _TEXT_FILE.split(source, maxsplit=1)[-1].split(";"):
        within, names_a_row = places, False
        for name in filter(None, (_words(one) for one in cited.split(","))):
            if not (named := _named(within, name)):
                unknown.append(name)
                continue
            within = named
            names_a_row |= any(name in _words(cell) for one in within for cell in one.row)
        groups = [within]
        if names_a_row:
            groups = [[*row] for _, row in groupby(within, key=lambda one: one.line)]
        elif cells := [one for one in within if label and _is_labelled(one, label)]:
            groups = [cells]
        found &= all(any(pattern.search(one.text) for one in group) for group in groups)
    return found, unknown


def _labels(place: Place) -> Iterator[str]:
    return map(_words, (place.column, *place.row))


def _named(places: list[Place], name: str) -> list[Place]:
    """A heading, row or column that is the name wins over those that only contain it."""
    for pattern in (f"^{re.escape(name)}$", rf"(?<!\S){re.escape(name)}(?!\S)"):
        if found := [
            one
            for one in places
            if any(re.search(pattern, text) for text in (*map(_words, one.headings), *_labels(one)))
        ]:
            return found
    return []


def _is_labelled(place: Place, label: str) -> bool:
    is_figure = re.match(r"\W*\d", place.text)
    return bool(is_figure) and any(re.search(label, text) for text in _labels(place))


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.casefold()))


def _without_markup(text: str) -> str:
    """Drops what Markdown, HTML and LaTeX put inside a figure, as in `**270**&times;`."""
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
