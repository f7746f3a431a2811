"""Parses figures from a script's output, whose format is unknown. If in doubt, it raises."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cl33.bundle.printed import read_printed
from cl33.errors import Unsupported
from cl33.measure.figure import Figure, Unit

LABELS: dict[str, tuple[str, Unit]] = {
    "native_ppl": (r"native|intact|ops[-_ ]?on|baseline", "perplexity"),
    "ops_off_ppl": (r"ops[-_ ]?off|ablated|zeroed", "perplexity"),
    "ratio": (r"ratio|factor", "ratio"),
}
# How far two ways of summing the same fp32 values may differ, relative to the result.
ARITHMETIC_SLACK = 1e-4
_ANY_LABEL = "|".join(pattern for pattern, _ in LABELS.values())
# Not the 1 of "top-1" or the 0 of "Bs=0", nor a part of a longer word or number.
_NUMBER = re.compile(
    r"(?<![\w.,@])(?<![a-z]-)(?<!bs=)(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:e[-+]?\d\d?)?%?"
    r"(?![.,]?\d|[a-wyz_])"
)
_QUOTED = r"stored|card|expect|paper|claim|report|publish|reference"
_TOP1 = r"top.?1|acc(?!.?5)"
_MEASURED = rf"{_TOP1}|recomput|measur|ours|now|got|live|fresh"
_OTHER_MEASURE = r"top.?5|@5|\bce\b|bits|nats|nll|loss|entropy|xent|token|diff|delta|δ"


class Cell(NamedTuple):
    """A number, with the words that say what it is: those before it, or its column's heading."""

    text: str
    words: str
    line: str
    is_alone: bool  # on its line


def read_figure(output: str, name: str, sources: Sequence[str] = ()) -> Figure:
    """Reads one of LABELS, a source's rate, or "top1", the rate over all sources."""
    cells = [
        cell
        for cell in _cells(output.lower().splitlines())
        if not re.search(f"{_QUOTED}|{_OTHER_MEASURE}", cell.words)
    ]
    if name in LABELS:
        label, unit = LABELS[name]
        found = [cell for cell in cells if _is_labelled(cell, label, unit)]
    elif name in ("top5", "ce_bits"):
        raise Unsupported(f"{name} is not read from a script's output")
    else:
        unit = "rate"
        wanted = [name] if name != "top1" else []
        found = [cell for cell in cells if _is_rate_of(cell, wanted, sources or wanted)]
    spans = {read_printed(cell.text) for cell in found}
    if len(spans) != 1:
        raise Unsupported(f"the script's output has {len(spans) or 'no'} readings of {name}")
    value, low, high = spans.pop()
    return Figure(value, unit, (low, high))


def shows(output: str, value: float) -> bool:
    """Whether some number in the output is this value, rounded to within a per cent of it."""
    spans = (read_printed(number) for number in _NUMBER.findall(output.lower()) if len(number) < 40)
    is_rate = value <= 1
    for span in spans:
        for scale in (1, 100) if is_rate else (1,):
            low, high, slack = span.low / scale, span.high / scale, ARITHMETIC_SLACK * value
            if low - slack <= value <= high + slack and high - low <= 0.0201 * max(value, 0.5):
                return True
    return False


def _cells(lines: list[str]) -> Iterator[Cell]:
    headings: list[str] = []
    for line in lines:
        numbers = list(_NUMBER.finditer(line))
        if not numbers:
            if re.search("[a-z]", line):
                headings = [part for part in re.split(r"\s*[|\t,]\s*|\s{2,}", line.strip()) if part]
            continue
        starts = [0, *(number.end() for number in numbers)]
        words = [line[start : one.start()] for start, one in zip(starts, numbers, strict=False)]
        if len(headings) > len(numbers) and not re.search("[a-z]", "".join(words[1:])):
            words = [f"{words[0]} {heading}" for heading in headings[-len(numbers) :]]
        quoting = False  # "expected: native 68.6, ratio 270" quotes to the end of its clause
        for number, word in zip(numbers, words, strict=True):
            quoting = quoting and not re.search(r"[)\];]", word)
            yield Cell(number[0], f"{word} expected" if quoting else word, line, len(numbers) == 1)
            quoting = quoting or bool(re.search(r"expect|paper", word) and word in line)


def _is_labelled(cell: Cell, label: str, unit: Unit) -> bool:
    words = re.sub(rf"({_ANY_LABEL})\w*\s*/\s*\w*({_ANY_LABEL})", "", cell.words)  # "off / native"
    labels = re.findall(_ANY_LABEL, words)
    if not labels or not all(re.fullmatch(label, found) for found in labels):
        return False
    # A bare number beside others could be a loss.
    return (
        unit == "ratio"
        or cell.is_alone
        or bool(re.search("ppl|perplex", cell.words))
        or (bool(re.match(r"\W*(ppl|perplex)", cell.line)))
    )


def _is_rate_of(cell: Cell, wanted: list[str], sources: Sequence[str]) -> bool:
    named = [name for name in sources if re.search(rf"\b{re.escape(name.lower())}\b", cell.line)]
    if named != wanted or "." not in cell.text or read_printed(cell.text).value > 1:
        return False
    if not wanted:
        return bool(re.search(_TOP1, cell.words)) and not re.match(rf"\W*({_QUOTED})", cell.line)
    return cell.is_alone or bool(re.search(_MEASURED, cell.words))
