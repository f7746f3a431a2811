"""Reads the figure that stands where a ledger's `source` says, in a model card."""

import html
import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

from cl33.bundle.files import read_text
from cl33.bundle.printed import figures_in, is_same_figure

MAX_CARD_BYTES = 1 << 20

# The end of a URL is no file name.
_TEXT_FILE = re.compile(r"(?<![\w./:-])[\w./-]+\.(?:md|markdown|rst|txt|tex|html)(?![\w-])", re.I)
_STRUCK_OUT = re.compile(r"~~.*?~~|<(s|del|strike)\b[^<>]*>.*?</\1>|\\sout\{.*?\}", re.I)


def named_file(source: str) -> str | None:
    """Returns the first text file that a `source` names, as "README.md, Claim 1" does."""
    found = _TEXT_FILE.search(source)
    return found[0].removeprefix("./") if found else None


class Place(NamedTuple):
    """A paragraph, or a table's cell with its column's header and all the cells of its row."""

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
                row = tuple(cells) if tag == "td" else ()
                places.append(Place(cell, (*headings.values(),), column, row, line))
        elif content:
            if token.type == "inline" and re.fullmatch(r"h\d", tag):
                headings = {level: one for level, one in headings.items() if level < tag}
                headings[tag] = content
            places.append(Place(content, (*headings.values(),)))
    return places


def look_for(figure: str, source: str, label: str, places: list[Place]) -> list[str]:
    """Returns what is wrong with each cited place that does not hold the figure.

    After the file's name, a `source` gives headings, and then a row, a column or both, with commas
    between them and a semicolon before a further place. If it gives no row, the cells
    whose row or column matches the regex `label` must hold the figure, provided that there are any.
    """
    wrong = []
    after_the_file = re.sub(r"^\W*\([^()]*\)\W*$|^\W+$", "", _TEXT_FILE.split(source, 1)[-1])
    for cited in after_the_file.split(";"):
        names = [name for one in cited.split(",") if (name := _name(one.strip(" `'\".")))]
        within, names_a_row = _cited(places, names)
        groups = [within]
        if names_a_row:  # A table that is repeated must have it each time.
            groups = [[*row] for _, row in groupby(within, key=lambda one: one.line)]
        elif cells := [one for one in within if label and _is_labelled(one, label)]:
            groups = [cells]
        if not within:
            wrong.append(f"it has no place {', '.join(names)}")
        elif not all(any(_holds(one, figure) for one in group) for group in groups):
            wrong.append("it is not there")
    return wrong


def _cited(places: list[Place], names: list[str]) -> tuple[list[Place], bool]:
    """Reads the last two names as a row and a column if it can, and says if one is a row."""
    spellings: list[Callable[[str], str]] = [_name, lambda text: _name(text).casefold()]
    for count in range(max(0, len(names) - 2), len(names) + 1):
        for spelt in spellings:
            headings, labels = [*map(spelt, names[:count])], [*map(spelt, names[count:])]
            under = [one for one in places if _is_under(map(spelt, one.headings), headings)]
            for order in (labels, labels[::-1]):
                if found := _labelled(under, order, spelt):
                    return found, bool(labels) and [spelt(found[0].column)] != labels
    return [], False


def _is_under(headings: Iterator[str], names: list[str]) -> bool:
    """A heading may go on after a colon or a dash, as in "Claim 1: the bottleneck"."""
    titles = ((one, re.split(r": | [-–—] ", one)[0]) for one in headings)
    return all(any(name in title for title in titles) for name in names)


def _labelled(places: list[Place], labels: list[str], spelt: Callable[[str], str]) -> list[Place]:
    """`labels` is a row, a column or both. The leftmost column that has a row's name gives it."""
    if not labels:
        return places
    in_column = [one for one in places if spelt(one.column) == labels[-1]]
    if len(labels) == 1 and in_column:
        return in_column
    places = in_column if len(labels) == 2 else places
    rows = ([*map(spelt, one.row)] for one in places)
    indices = [row.index(labels[0]) if labels[0] in row else None for row in rows]
    first = min((index for index in indices if index is not None), default=-1)
    return [one for one, index in zip(places, indices, strict=True) if index == first]


def _holds(place: Place, figure: str) -> bool:
    """A cell states its first figure, and a paragraph any of them."""
    found = figures_in(place.text)
    return any(is_same_figure(one, figure) for one in (found[:1] if place.row else found))


def _is_labelled(place: Place, label: str) -> bool:
    labels = (_name(one).casefold() for one in (place.column, *place.row))
    return bool(re.match(r"\W*\d", place.text)) and any(re.search(label, one) for one in labels)


def _name(text: str) -> str:
    """A `source` cannot spell a comma or a semicolon inside a name, so neither counts."""
    return " ".join(re.sub("[,;_]", " ", _without_markup(text)).split())


def _without_markup(text: str) -> str:
    """Drops what Markdown, HTML and LaTeX put inside a figure, as in `**270**&times;`."""
    text = re.sub(r"</?(?:b|i|em|strong|code)>", "", _STRUCK_OUT.sub("", text))
    text = unicodedata.normalize("NFKC", html.unescape(text)).replace("\u200b", "")
    text = text.replace("\\times", "×").replace("\\,", " ").replace("−", "-")
    return " ".join(re.sub(r"[*`${}\\]|(?<![^\W_])_+|_+(?![^\W_])", "", text).split())
