"""What one run of a script computed for each position of its rows, and what it printed."""

import math
import re
from collections.abc import Callable

import torch
from torch import Tensor

from cl33.bundle.printed import read_printed
from cl33.bundle.slices import Slice
from cl33.cuts import NATIVE, OPS_OFF
from cl33.foreign.witness.following import Ending
from cl33.foreign.witness.observer import Observer
from cl33.measure.decoding import Decoding, row_sums
from cl33.measure.scoring import Score

# Our path is accepted if each row's losses are this close to the script's, in mean nats a token.
AGREEMENT = 1e-4
# The same for a probe. Another batch size flips the float16 rounding of a few record entries.
PROBE_AGREEMENT = 1e-3
# The rows that are compared hold about this many tokens, and are at least two.
COMPARED_TOKENS = 2048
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


class Run:
    """`rows` is None where the script chose its own windows of text."""

    def __init__(self, script: str, rows: Slice | None, seen: Observer, ending: Ending) -> None:
        self.script, self.ending, self.output = script, ending, ending.output
        self.decodes, self.batches, self.vocab_size = seen.decodes, seen.batches, seen.vocab_size
        self.saw_other_text, self.sources = seen.saw_other_text, rows.sources if rows else None
        self.chose_its_text = rows is None
        if rows is None:
            places = seen.distinct.any(1).nonzero()[:, 0].tolist()
        else:
            length = max((batch.length for batch in seen.batches), default=0)
            known = seen.first_copies(length)
            places = [known[row.tobytes()] for row in seen.ids[:, :length].numpy()]
        self.ids, time = seen.ids[places, :-1], seen.ids.shape[1] - 2 + self.decodes
        self.scored = (seen.distinct + seen.repeats)[places, :time] >= 2 - self.decodes
        self.due = torch.ones_like(self.scored) if rows else seen.distinct[places, :time] > 0
        # Where ops-off changes nothing, its losses were taken for a repeat of the native ones.
        distinct = seen.distinct[places, :time, None]
        self.conditions = [
            one[places, :time].where(distinct > turn, seen.conditions[0][places, :time])
            for turn, one in enumerate(seen.conditions)
            if turn < 2 or (distinct[self.scored] > turn).all()
        ]
        self.whole_rows = self.scored.all(1).nonzero()[:, 0] if time > 0 else torch.empty(0)

    def condition(self, cut: str) -> int:
        """Tells ops-off from native by the printed labels. Failing that, it has the higher loss."""
        nats = [float(one[self.scored][:, 0].mean()) for one in self.conditions]
        turns = list(range(1 if self.decodes else len(nats)))

        def named(label: str) -> list[int]:
            return [one for one in turns if shows_loss(labelled(self.output, label), nats[one])]

        native = min(named(NATIVE) or turns, key=nats.__getitem__)
        others = [one for one in [*named(OPS_OFF), *turns] if one != native]
        return native if cut == NATIVE or not others else others[0]

    def score(self, cut: str) -> Score:
        losses = self.conditions[self.condition(cut)][..., 0].where(self.due, 0)
        return Score(losses.sum(1).numpy(), self.due.sum(1).double().numpy())

    def decoding(self) -> Decoding:
        return Decoding(row_sums(self.conditions[0]), self.ids.numpy(), self.sources)

    @property
    def compared_rows(self) -> Tensor:
        count = min(len(self.whole_rows), max(2, COMPARED_TOKENS // self.ids.shape[1]))
        return self.whole_rows[torch.linspace(0, len(self.whole_rows) - 1, count).long()]

    def gap(
        self, losses: Callable[[Tensor], Tensor], cut: str, device: torch.device, size: int
    ) -> float:
        """Gets our `losses` of some rows, `size` at a time. Returns the worst row's mean gap."""
        theirs, gaps = self.conditions[self.condition(cut)], []
        for some in self.compared_rows.split(size):
            ours = losses(self.ids[some].to(device)).cpu()
            gaps.append((ours - theirs[some, :, 0]).abs().mean(1))
        return float(torch.cat(gaps).nan_to_num(math.inf).max())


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
