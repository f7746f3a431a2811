"""Looks for a figure in a script's output, whose format is unknown."""

import math
import re

from cl33.bundle.printed import read_printed

LABELS = {
    "native": r"native|intact|ops[-_ ]?on|baseline",
    "ops_off": r"ops[-_ ]?off|ablated|zeroed",
    "ratio": r"ratio|factor",
}
QUOTED = r"stored|card|expect|paper|claim|report|publish|reference|stated"
# How far two ways of summing the same fp32 values may differ, relative to the result.
ARITHMETIC_SLACK = 1e-4
# Not the 1 of "top-1" or the 0 of "Bs=0", nor a part of a longer word or number.
_NUMBER = re.compile(
    r"(?<![\w.@])(?<![a-z]-)(?<!bs=)(?:[1-9]\d{0,2}(?:,\d{3})+|\d{1,30})(?:\.\d{1,20})?"
    r"(?:e[-+]?\d\d?)?(?!\.?\d|[a-wyz_]{2})"
)


def numbers(text: str) -> list[str]:
    return _NUMBER.findall(text.lower())


def shows(text: str, value: float, margin: float = 0.0) -> bool:
    """Whether some number in the text is this value, rounded."""
    margin += ARITHMETIC_SLACK * abs(value)
    spans = (read_printed(one) for one in numbers(text) if "." in one or value >= 1.5)
    return any(span.low - margin <= value <= span.high + margin for span in spans)


def shows_loss(text: str, nats: float) -> bool:
    """A loss may be given as a perplexity, or with decimals in nats or bits."""
    decimals = " ".join(one for one in numbers(text) if "." in one)
    in_logs = shows(decimals, nats) or shows(decimals, nats / math.log(2))
    return in_logs or shows(text, math.exp(min(nats, 700)))


def labelled(text: str, label: str) -> str:
    """Returns what follows one of LABELS on a line, or stands under it in a table."""
    lines = [re.split(QUOTED, line)[0] for line in text.lower().splitlines()]
    any_label = "|".join(LABELS.values())
    found = re.findall(rf"(?:{LABELS[label]})(.*?)(?={any_label}|$)", "\n".join(lines), re.M)
    headings: list[str] = []
    for line in lines:
        if not (cells := numbers(line)):
            headings = re.findall(any_label, line) or headings
        elif len(cells) == len(headings) > 1:
            found += [
                one
                for name, one in zip(headings, cells, strict=True)
                if re.match(LABELS[label], name)
            ]
    return " ".join(found)
