"""A document is a list of blocks. It is printed to the terminal, as Markdown or as a page.

A block holds plain text, and each printer escapes all of it, so a user's text stays text.
"""

import html
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rich.cells import cell_len, set_cell_size

from cl33.errors import visible

WIDTH = 100
Cells = tuple[str, ...]


@dataclass
class Heading:
    text: str
    about: str = ""
    verdict: str = ""
    level: int = 2  # The terminal leaves out the title, whose level is 1.


@dataclass
class Paragraph:
    """Only the page has the paragraphs that guide a reader who has never seen the paper."""

    text: str
    style: Literal["plain", "strong", "aside", "guide"] = "plain"
    command: str = ""  # It follows the text, and can be copied as it stands.


@dataclass
class Items:
    lines: Sequence[str]


@dataclass
class Code:
    text: str
    language: str = ""


@dataclass
class Table:
    columns: Cells
    rows: Sequence[Cells]
    is_bare: bool = False  # The terminal gives it no header, and aligns all such tables alike.


@dataclass
class Plot:
    """Only the page has it, so it is drawn only for that."""

    title: str
    caption: str
    svg: Callable[[], str]


@dataclass
class Reading:
    """A text on the page, as pairs of a token and what was read in its place, if that differs."""

    title: str
    caption: str
    tokens: list[tuple[str, str | None]]


@dataclass
class Fold:
    """The terminal prints it only with -v, and then first, so that the summary ends the screen."""

    title: str
    blocks: "list[Block]" = field(default_factory=list)
    is_open: bool = False  # On the page.


Block = Heading | Paragraph | Items | Code | Table | Plot | Reading | Fold


def to_terminal(blocks: Sequence[Block], verbose: bool = False) -> list[str]:
    folds = [one for one in blocks if isinstance(one, Fold) and verbose]
    shown = [part for one in folds for part in (Heading(one.title), *one.blocks)]
    shown += [one for one in blocks if not isinstance(one, Fold)]
    bare = [row for one in shown if isinstance(one, Table) and one.is_bare for row in one.rows]
    bare_lines = iter(_aligned(bare))
    lines: list[str] = []
    first_claim = next((one for one in shown if isinstance(one, Heading) and one.verdict), None)
    for block in shown:
        match block:
            case Heading(text, about, verdict, level=2):
                title = f"{text:<7}  {about}" if about else text
                found = [f"{title:<{WIDTH - 14}}  {verdict}".rstrip()]
            case Paragraph(text, "aside"):
                found = _wrapped(text, indent="  ")
            case Paragraph(text, "plain" | "strong", command):
                found = [f"{text} {command}"] if command else _wrapped(text)
            case Items(items):
                found = [*items]
            case Code(text):
                found = text.splitlines()
            case Table(columns, rows, is_bare):
                found = [next(bare_lines) for _ in rows] if is_bare else _aligned([columns, *rows])
            case _:
                found = []
        if lines and found and (block is first_claim or _stands_apart(block, lines[-1])):
            lines.append("")
        lines += found
    return list(map(visible, lines))


def _stands_apart(block: Block, last_line: str) -> bool:
    """An empty line opens each section, and ends one that is indented. The claims are one table."""
    match block:
        case Heading(verdict=verdict):
            return not verdict
        case Paragraph(style="strong"):
            return True
        case Paragraph(style="plain", command="") | Items():
            return last_line.startswith(" ")
    return False


def _aligned(table: Sequence[Cells]) -> list[str]:
    table = [("", *map(visible, cells)) for cells in table]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(set_cell_size, cells, widths)).rstrip() for cells in table]


def _wrapped(text: str, indent: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(
        WIDTH, indent, indent, break_on_hyphens=False, break_long_words=False
    )
    return wrapper.wrap(visible(text))


def to_markdown(blocks: Sequence[Block], top: int = 2) -> str:
    """`top` is the level of the title."""
    return "\n\n".join(filter(None, (_markdown(block, top) for block in blocks))) + "\n"


def _markdown(block: Block, top: int) -> str:
    match block:
        case Heading(text, about, verdict) if verdict:
            return f"**{_escaped(text)}: {verdict}.** {_escaped(about)}".rstrip()
        case Heading(text, about, _, level):
            return f"{'#' * (top + level - 1)} {_escaped(text + f': {about}' * bool(about))}"
        case Paragraph(text, "strong"):
            return f"**{_escaped(text)}**"
        case Paragraph(text, "plain" | "aside", command):
            return f"{_escaped(text)} {_code_span(command)}" if command else _escaped(text)
        case Items(items):
            return "\n".join(f"- {_escaped(item)}" for item in items)
        case Code(text, language):
            fence = _fence(text, 3)
            return "\n".join([fence + language, *map(visible, text.splitlines()), fence])
        case Table(columns, rows) if rows:
            head, *body = (f"| {' | '.join(map(_escaped, cells))} |" for cells in (columns, *rows))
            return "\n".join([head, "|" + "---|" * len(columns), *body])
        case Fold(title, blocks):
            inside = to_markdown(blocks, top)
            return f"<details><summary>{_html(title)}</summary>\n\n{inside}\n</details>"
    return ""


def _escaped(text: str) -> str:
    """Keeps a text from becoming markup, a link or a mention."""
    text = re.sub(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", visible(text))
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"@|:(?=//)|(?<=www)\.", "\\g<0>&#8203;", text)


def _code_span(text: str) -> str:
    fence, padded = _fence(text, 1), f" {text} " if "`" in text else text
    return fence + visible(padded) + fence


def _fence(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def to_page(blocks: Sequence[Block]) -> str:
    """The page is one file, which loads nothing and runs nothing. Its first block is its title."""
    title = blocks[0]
    assert isinstance(title, Heading)
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
    head = (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        f'<link rel="icon" href="data:,">\n<title>{_html(title.text)}</title>',
        f"<style>\n{Path(__file__).with_name('page.css').read_text('utf-8')}</style>\n</head>",
    )
    return "\n".join([*head, "<body>", *_elements(blocks), "</body>\n</html>\n"])


def _elements(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        match block:
            case Heading(text, about, verdict, level):
                badge = f'<span class="badge {verdict.partition(" ")[0]}">{verdict}</span>'
                words = _html(text + f": {about}" * bool(about))
                yield f"<h{level}><span>{words}</span>{badge * bool(verdict)}</h{level}>"
            case Paragraph(text, style, command):
                code = f" <code>{_html(command)}</code>" * bool(command)
                yield f'<p class="{style}">{_html(text)}{code}</p>'
            case Items(items) if items:
                yield f"<ul>{''.join(f'<li>{_html(item)}</li>' for item in items)}</ul>"
            case Code(text):
                yield f"<pre>{'<br>'.join(map(_html, text.splitlines()))}</pre>"
            case Table(columns, rows, is_bare) if rows:
                yield f'<table class="{"bare" * is_bare}"><thead><tr>'
                yield "".join(f"<th>{_html(name)}</th>" for name in columns) + "</tr></thead>"
                for row in rows:
                    cells = zip(map(_html, columns), map(_html, row), strict=True)
                    shown = "".join(f'<td title="{name}">{text}</td>' for name, text in cells)
                    mark = "" if _ALARMS.isdisjoint(row) else "marked"
                    yield f'<tr class="{mark}">{shown}</tr>'
                yield "</table>"
            case Plot(title, caption, svg):
                yield _figure(title, svg(), caption)
            case Reading(title, caption, tokens):
                passage = "".join(map(_token, tokens))
                yield _figure(title, f'<p class="passage">{passage}</p>', caption)
            case Fold(title, parts, is_open):
                yield f"<details{' open' * is_open}><summary>{_html(title)}</summary>"
                yield from (*_elements(parts), "</details>")


# A table's row with one of these cells stands out on the page.
_ALARMS = {"MISSED", "FAILED", "ERROR", "fail", "error", "differs"}


def _figure(title: str, body: str, caption: str) -> str:
    return (
        f"<figure><h3>{_html(title)}</h3>{body}<figcaption>{_html(caption)}</figcaption></figure>"
    )


def _token(pair: tuple[str, str | None]) -> str:
    token, guess = html.escape(pair[0]), html.escape(pair[1] or "")
    missed = f'<span class="miss"><del>{token}</del><ins>{guess}</ins></span>'
    return token if pair[1] is None else missed


def _html(text: str) -> str:
    return html.escape(visible(text))
