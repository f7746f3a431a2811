"""Figures as a paper prints them, and the values that round to them."""

import re
from decimal import Decimal
from typing import NamedTuple

_SCALES: dict[str, int | Decimal] = {"k": 10**3, "M": 10**6, "B": 10**9, "%": Decimal("0.01")}
_NUMBER = r"[-+]?(?:[1-9]\d{0,2}(?:[, \u00a0\u202f]\d{3})+|\d+)?(?:\.\d+)?(?:[eE][-+]?\d{1,2})?"
_FIGURE = re.compile(rf"[≈~]?\s*(?P<number>{_NUMBER})\s*(?:(?P<scale>[kMB%])|[×xX])?", re.ASCII)
# How running text may spell a unit.
_SPELLINGS = {r"-?fold\b|times\b": "×", r"million\b": "M", r"billion\b": "B"}
_ONE = rf"(?=[-+]?\.?\d){_NUMBER}(?: ?(?:[×%]|[kMBxX](?![^\W\d])))?"
# A figure or a range that is a whole word: "270" is not in "1,270", "270.5" or the hash "270fe".
_IN_TEXT = re.compile(
    rf"(?:(?<![\w.])(?<![^\W\d]-)(?<!\d,)|(?<=\dx))((?>{_ONE}))(?: ?(?:[–—-]+|to) ?((?>{_ONE})))?"
    r"(?:(?<=[x×])|(?![.,]?\d|\w))"
)


class Span(NamedTuple):
    """A figure, and the ends of what rounds to it."""

    value: float
    low: float
    high: float


def read_printed(text: str, digits: int | None = None) -> Span:
    """Reads "0.820" as 0.8195 to 0.8205, and "≈21,000" with 2 digits as 20,500 to 21,500.

    A range such as "1.19–1.22×" spans from 1.185 to 1.225. A scale after the second end applies to
    both, so "80–90%" starts at 0.795.
    """
    text = " ".join(text.replace("−", "-").split())
    words = re.split(r"(?<=[\d×xkMB%]) ?[–—-] ?", text, maxsplit=1)
    if len(words) == 2 and words[1][-1:] in _SCALES and words[0][-1].isdigit():
        words[0] += words[1][-1]
    ends = [_read_one(word, digits) for word in words]
    if ends[0].value > ends[-1].value:
        raise ValueError(f"{text} runs from high to low")
    return Span((ends[0].value + ends[-1].value) / 2, ends[0].low, ends[-1].high)


def figures_in(text: str) -> list[str]:
    """Returns each figure in a text, in order. A range comes whole, and then as its two ends."""
    for spelling, unit in _SPELLINGS.items():
        text = re.sub(rf"(?<=\d) ?(?:{spelling})", unit, text)
    pairs = _IN_TEXT.findall(text)
    return [one for a, b in pairs for one in ((f"{a}–{b}", a, b) if b else (a,))]


def is_same_figure(found: str, stated: str) -> bool:
    """Whether two figures have one value and one precision. A stated × must be found too."""
    try:
        is_ratio = [one.rstrip()[-1] in "×xX" for one in (stated, found)]
        return read_printed(found) == read_printed(stated) and is_ratio != [True, False]
    except ValueError:
        return False


def printed_like(value: float, example: str, digits: int | None = None) -> str:
    """Prints a value with the decimals, separators, scale and signs of another printed figure."""
    found = [*re.finditer(r"(\d[\d, ]*\d|\d|(?=\.))(?:\.(\d+))?([eE][-+]?\d+)?", example)][-1]
    unit, sign = example[found.end() :], "≈" * example.startswith(("≈", "~"))
    value /= float(_SCALES.get(unit.strip(), 1))
    decimals = len(found[2] or "")
    if found[3]:
        return f"{sign}{Decimal(value):.{decimals}e}{unit}"
    if digits:
        value = float(f"{value:.{digits}g}")
        decimals = max(0, digits - 1 - Decimal(value).adjusted())
    grouped = "," if "," in found[1] or len(found[1]) < 4 else ""
    return f"{sign}{value:{grouped}.{decimals}f}{unit}"


def _read_one(text: str, digits: int | None) -> Span:
    found = _FIGURE.fullmatch(text)
    if not found or not re.match(r"[-+]?\.?\d", found["number"]) or len(text) > 60:
        raise ValueError(
            f'"{text[:60]}" is not a finite figure such as "0.820", "18,552.6" or "270×"'
            " (a point marks decimals, a comma thousands)"
        )
    number = Decimal(re.sub(r"[,\s]", "", found["number"]))
    last_place = number.adjusted() - digits + 1 if digits else int(number.as_tuple().exponent)
    half = Decimal(5).scaleb(last_place - 1)
    scale = _SCALES.get(found["scale"], 1)
    return Span(*(float(end * scale) for end in (number, number - half, number + half)))
