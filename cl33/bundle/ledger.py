"""The ledger: what is claimed about a bundle. Every figure that a bundle states stands in one."""

import re
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from cl33 import paths
from cl33.bundle.files import Section, read_toml
from cl33.bundle.manifest import inside_name
from cl33.bundle.model_card import look_for, named_file, read_places
from cl33.bundle.printed import Span, read_printed
from cl33.ranges import Range

FORMAT = 1
MODEL_CARD_CLAIM = "integrity.model_card"
_PUBLISHED = "published:"  # In `given`, this marks a key of the published ledger.
# What a card's table is likely to call these figures, in lower case.
_CARD_LABELS = {
    "bottleneck.native_ppl": r"\b(native|intact)\b",
    "bottleneck.ops_off_ppl": r"\bops.off\b",
    "bottleneck.ratio": r"\bratio\b",
}


def _as_printed(value: Any) -> Any:
    """An unquoted 0.820 arrives as a Decimal, which keeps its trailing zero."""
    return str(value) if type(value) in (Decimal, int) else value


def _as_number(value: Any) -> float:
    if type(value) is float:
        return value
    if type(value) not in (str, Decimal, int):
        raise ValueError("must be a number")
    span = read_printed(str(value))
    if re.search(r"[\d×xkMB%] ?[–—-] ?\d", str(value)):
        raise ValueError("must be one number, not a range")
    return span.value


Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,100}$")]
FileName = Annotated[str, AfterValidator(inside_name)]
Hash = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Count = Annotated[int, Field(gt=0, strict=True)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_as_number)]
Printed = Annotated[str, BeforeValidator(_as_printed)]


class Entry(Section):
    claim: Annotated[str, Field(pattern=r"^\w+(\.\w+)+$")]
    checkpoint: str | None = None
    slice: str | None = None
    of: str | None = None  # The cut, source, file or property that the claim is about.
    # An entry has at most one of these four. With none, the test's own threshold holds.
    printed: Printed | None = None
    at_least: Number | None = None
    at_most: Number | None = None
    between: tuple[Number, Number] | None = None
    digits: Annotated[Count, Field(le=30)] | None = None
    slack: Annotated[Number, Field(gt=0, lt=1)] | None = None
    on_miss: Literal["inconclusive", "not-replicated"] | None = None
    fail_below: Number | None = None
    caution_above: Number | None = None
    drift: Annotated[Number, Field(ge=0)] | None = None
    # The terms of an arithmetic claim: other entries' keys, printed figures, or exact integers.
    given: tuple[Annotated[int, Field(strict=True)] | Printed, ...] = ()
    weights: tuple[int, ...] = ()
    basis: Literal["paper", "arithmetic", "frozen", "ours"] = "ours"
    source: str = ""
    reason: str = ""

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        ranges = [self.printed, self.at_least, self.at_most, self.between]
        stated = sum(one is not None for one in ranges)
        if stated > 1:
            raise ValueError("give only one of printed, at_least, at_most and between")
        if self.printed is not None:
            read_printed(self.printed, self.digits)
        elif self.digits or self.slack:
            raise ValueError("digits and slack go with printed")
        if self.between and self.between[0] > self.between[1]:
            raise ValueError("between runs from high to low")
        if (self.slack or self.on_miss or self.caution_above is not None) and not self.reason:
            raise ValueError("slack, on_miss and caution_above need a reason")
        if self.fail_below is not None and not self.on_miss:
            raise ValueError("fail_below goes with on_miss")
        return self

    @property
    def cited_file(self) -> str | None:
        """The text file that the printed figure was copied from. A frozen one was measured."""
        return named_file(self.source) if self.printed and self.basis != "frozen" else None

    @property
    def range(self) -> Range | None:
        """The range as stated, before any allowance for floating-point arithmetic."""
        if self.printed is not None:
            value, low, high = read_printed(self.printed, self.digits)
            slack = abs(value) * (self.slack or 0)
            text = self.printed + (f" ±{100 * self.slack:g}%" if self.slack else "")
            return Range(min(low, value - slack), max(high, value + slack), text, is_printed=True)
        if self.at_least is not None:
            return Range.compared(">=", self.at_least)
        if self.at_most is not None:
            return Range.compared("<=", self.at_most)
        return self.between and Range.between(*self.between)

    @property
    def is_frozen_figure(self) -> bool:
        """Whether it holds the model's own figure, which `cl33 freeze` writes."""
        return self.basis == "frozen" and (self.printed is not None or self.range is None)


class CheckpointEntry(Section):
    """A file of the bundle, or a plain causal LM on the Hub."""

    file: FileName = ""
    probe: FileName | None = None
    core: bool = True  # Whether -m core audits it.
    hub: Annotated[str, Field(pattern=r"^\w[\w.-]*(/[\w.-]+)?$")] | None = None
    revision: str | None = None
    sha256: Hash | None = None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if bool(self.file) == bool(self.hub):
            raise ValueError("give exactly one of file and hub")
        if self.probe if self.hub else self.revision or self.sha256:
            raise ValueError("probe goes with file, and revision and sha256 go with hub")
        return self


class Dataset(Section):
    """WikiText: one file on the Hub, and the token ids that it must give."""

    repository: str
    revision: str
    file: str
    tokens: Count
    sha256: Hash
    window: Count = 1024


class SliceEntry(Section):
    file: FileName | None = None
    wikitext: Dataset | None = None
    every: Count = 1  # Keeps every n-th row, for controls that need no more.

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.file is None) == (self.wikitext is None):
            raise ValueError("give exactly one of file and wikitext")
        return self


class Pin(Section):
    sha256: Hash
    bytes: Count


class Release(Section):
    repository: str
    revision: str
    manifest: Pin
    files: dict[FileName, Pin]


class Coverage(Section):
    """A claim of the paper that no released file can settle."""

    claim: str
    reason: str
    needs: str = ""


class Paper(Section):
    """The paper whose figures a ledger states."""

    title: str
    author: str = ""
    doi: str = ""

    @property
    def citation(self) -> str:
        return ", ".join(filter(None, (self.author, self.title, self.doi and f"DOI {self.doi}")))


class Ledger(Section):
    format: int = FORMAT
    name: str = "unnamed"  # Reports of one name can be compared with each other.
    adapter: FileName | None = None
    card_arithmetic: bool = False  # Adds the published ledger's arithmetic entries.
    paper: Paper | None = None
    release: Release | None = None
    checkpoints: dict[Name, CheckpointEntry] = Field(default_factory=dict)
    slices: dict[Name, SliceEntry] = Field(default_factory=dict)
    rows: Annotated[dict[str, Entry], Field(min_length=1)]
    coverage: dict[Name, Coverage] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _fan_out(cls, data: dict[str, Any]) -> dict[str, Any]:
        """An entry whose `of` is a list becomes one entry for each item, keyed `key-item`."""
        if str(data.get("format", FORMAT)) != str(FORMAT):
            raise ValueError(f"format {data['format']}: this cl33 reads format {FORMAT}; upgrade")
        if not isinstance(data.get("rows"), dict):
            return data
        rows = {}
        for key, entry in data["rows"].items():
            items = entry.get("of") if isinstance(entry, dict) else None
            fanned = [(key, entry)]
            if isinstance(items, list) and items:
                fanned = [(f"{key}-{item}", {**entry, "of": item}) for item in items]
            for name, one in fanned:
                if name in rows:
                    raise ValueError(f"rows.{name}: two entries have this key")
                rows[name] = one
        return {**data, "rows": rows | (_card_arithmetic() if data.get("card_arithmetic") else {})}

    @model_validator(mode="after")
    def _references_hold(self) -> Self:
        for key, entry in self.rows.items():
            try:
                if entry.checkpoint is not None and entry.checkpoint not in self.checkpoints:
                    raise ValueError(f"there is no [checkpoints.{entry.checkpoint}]")
                if entry.slice is not None and entry.slice not in self.slices:
                    raise ValueError(f"there is no [slices.{entry.slice}]")
                self.given(entry)
            except ValueError as error:
                raise ValueError(f"rows.{key}: {error}") from error
        return self

    @model_validator(mode="after")
    def _add_model_card_entries(self) -> Self:
        """Adds an entry for each cited text file.

        We have never seen a pinned release's markup, so its entry has no range and cannot fail.
        """
        for name in sorted({entry.cited_file or "" for entry in self.rows.values()} - {""}):
            if (key := f"figures-in-{name}") in self.rows:
                raise ValueError(f"rows.{key}: this key is taken by the check of {name}")
            limit = None if self.release else 0.0
            self.rows[key] = Entry(claim=MODEL_CARD_CLAIM, of=name, at_most=limit)
        return self

    @model_validator(mode="after")
    def _add_readable_entries(self) -> Self:
        """A ledger that states a total top-1 makes Claim 2, so that claim's threshold is tested.

        The ledger did not ask for this test, so a miss fails the claim and not the run.
        """
        tested = {one.checkpoint for one in self.rows.values() if one.claim == "transcript.floor"}
        for key, one in list(self.rows.items()):
            is_stated = one.range and not one.is_frozen_figure
            if one.claim == "transcript.total_top1" and is_stated and one.checkpoint not in tested:
                entry = Entry(
                    claim="transcript.floor",
                    checkpoint=one.checkpoint,
                    slice=one.slice,
                    on_miss="not-replicated",
                    reason="the ledger does not ask for a top-1 of 0.8",
                )
                self.rows.setdefault(f"{key}-readable", entry)
        return self

    def check_card(self, name: str, path: Path) -> list[str]:
        """Returns each figure that the file `name` does not state where it is cited."""
        places, missing = read_places(path), []
        for key, one in self.rows.items():
            if one.printed and one.cited_file == name:
                label = _CARD_LABELS.get(one.claim, "")
                if one.claim == "transcript.top1":
                    label = f"^{re.escape((one.of or '').casefold().replace('_', ' '))}$"
                for cause in look_for(one.printed, one.source, label, places)[:1]:
                    missing.append(f"{one.printed} (rows.{key}: {one.source}: {cause})")
        return missing

    def given(self, entry: Entry) -> list[Span]:
        def span(term: int | str) -> Span:
            if isinstance(term, int):
                return Span(term, term, term)
            rows = published_ledger().rows if term.startswith(_PUBLISHED) else self.rows
            if (row := rows.get(term.removeprefix(_PUBLISHED))) and row.printed:
                return read_printed(row.printed, row.digits)
            return read_printed(term)

        return [span(term) for term in entry.given]


def read_ledger(path: Path) -> Ledger:
    return read_toml(path, Ledger)


_read_once = cache(read_ledger)


def published_ledger() -> Ledger:
    return _read_once(paths.PUBLISHED_LEDGER)


def published_release() -> Release:
    release = published_ledger().release
    assert release
    return release


def _card_arithmetic() -> dict[str, Entry]:
    rows = published_ledger().rows

    def borrowed(entry: Entry) -> Entry:
        given = (f"{_PUBLISHED}{term}" if term in rows else term for term in entry.given)
        source = entry.source.replace("README.md", "model card")  # Not the borrower's own README.
        return entry.model_copy(update={"given": tuple(given), "source": source})

    return {f"paper-{key}": borrowed(row) for key, row in rows.items() if row.basis == "arithmetic"}
