"""The second witness: the release's own scripts, run whole, and a cautious reading of their output."""

import os
import re
import subprocess
import sys

from cl33.bundle.foreign.code import Code
from cl33.bundle.printed import read_printed
from cl33.bundle.tree import File
from cl33.errors import Unsupported, first_line
from cl33.measure.figure import Figure, Unit

MAX_KEPT_CHARACTERS = 20_000

# Not the 1 of "top-1", nor a part of a longer word or number.
_NUMBER = re.compile(
    r"(?<![\w.,@])(?<![a-z]-)(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:e[-+]?\d+)?%?(?![.,]?\d|[a-wyz_])"
)
_QUOTED = r"stored|card|expect|paper|claim|report|publish|reference"
_MEASURED = r"recomput|measur|ours|now|got|live|fresh|this run|top.?1|acc"
_TOTAL = r"total|overall|aggregate|pooled|\ball\b"
LABELS: dict[str, tuple[str, Unit]] = {
    "native_ppl": (r"native|intact|ops[-_ ]?on|baseline", "perplexity"),
    "ops_off_ppl": (r"ops[-_ ]?off|ablated|zeroed", "perplexity"),
    "ratio": (r"ratio|factor", "ratio"),
}


def run_script(code: Code, script: str, files: list[File], arguments: list[str]) -> str:
    """Its output. The exit status says little: the release's second script exits 0 on a mismatch."""
    if script in code.withheld:
        raise Unsupported(str(code.trust_error()))
    if script not in code.sources:
        raise Unsupported(f"the bundle has no {script}")
    try:
        code.link(files)
        done = subprocess.run(
            [sys.executable, script, *arguments],
            cwd=code.folder,
            env={**os.environ, "PYTHONIOENCODING": "utf-8", "PYTHONSAFEPATH": ""},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise Unsupported(f"{script} could not be started: {first_line(error)}") from error
    output = done.stdout + (
        f"{done.stderr}(exit status {done.returncode})" if done.returncode else ""
    )
    return output.replace(f"{code.folder}{os.sep}", "")[-MAX_KEPT_CHARACTERS:]


def read_figure(output: str, name: str) -> Figure:
    """`name` is one of LABELS, "top1" for the total, or a source. Any doubt is `Unsupported`."""
    lines = output.lower().splitlines()
    if name in LABELS:
        label, unit = LABELS[name]
        texts = {text for line in lines for text in _after_label(line, label)}
    else:
        label, unit = _TOTAL if name == "top1" else rf"\b{re.escape(name.lower())}\b", "rate"
        texts = {text for number in range(len(lines)) for text in _rates(lines, number, label)}
    spans = {read_printed(text) for text in texts}
    if len(spans) != 1:
        raise Unsupported(f"the script's output has {len(spans) or 'no'} readings of {name}")
    value, low, high = spans.pop()
    return Figure(value, unit, (low, high))


def _after_label(line: str, label: str) -> list[str]:
    """The number that follows the label, with no other label and no quotation in between."""
    line = re.sub(r"\([^)]*\)|\[[^\]]*\]", " ", line)
    line = re.split(_QUOTED, line)[0]
    others = "|".join(pattern for pattern, _ in LABELS.values())
    if re.search(rf"({others})\w*\s*/\s*\w*({others})", line):  # "ratio ops-off / native = 270"
        line = re.sub(rf"\w*({others})\w*\s*/\s*\w*({others})\w*", " ", line)
    found = []
    for mention in re.finditer(label, line):
        number = _NUMBER.search(line, mention.end())
        between = line[mention.end() : number.start()] if number else ""
        if number and not re.search(rf"{others}|nll|loss|nats|bits|token", between):
            found += [] if re.search(r"\b(nll|loss)\b", line[: mention.start()]) else [number[0]]
    return found


def _rates(lines: list[str], index: int, label: str) -> list[str]:
    """The measured top-1 on a line, which may also hold the stored one and other measures."""
    line = lines[index]
    if not (mention := re.search(label, line)):
        return []
    numbers = [
        number
        for number in _NUMBER.finditer(line, mention.end())
        if "." in number[0] and read_printed(number[0]).value <= 1
    ]
    starts = [mention.end(), *(number.end() for number in numbers)]
    words = [line[start : number.start()] for start, number in zip(starts, numbers, strict=False)]
    if not any(re.search(f"{_QUOTED}|{_MEASURED}", word) for word in words):
        above = (text for text in reversed(lines[:index]) if not re.search(r"\d\.\d", text))
        header = next((text for text in above if re.search(_QUOTED, text)), "")
        columns = re.findall(rf"{_QUOTED}|{_MEASURED}|top.?5|diff|delta", header)
        words = columns if len(columns) == len(numbers) else words
    kept = [
        (number[0], word)
        for number, word in zip(numbers, words, strict=True)
        if not re.search(rf"{_QUOTED}|top.?5|@5|\bce\b|bits|entropy|diff|delta|δ", word)
    ]
    labelled = [text for text, word in kept if re.search(_MEASURED, word)]
    return labelled or [text for text, _ in kept]
