"""The JSON report: a receipt of one run. Every table and page is rendered from it alone."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from cl33.bundle.files import read_text, validate, write_text
from cl33.catalogue import Kind
from cl33.errors import AuditError
from cl33.report.training_results import TrainingControls

FORMAT = 1
MAX_REPORT_BYTES = 16 << 20

Verdict = Literal[
    "pass", "fail", "error", "inconclusive", "not-replicated", "reported", "unmeasured"
]
ClaimVerdict = Literal[
    "holds", "partly holds", "does not hold", "not settled", "reported", "unmeasured"
]
Finite = Annotated[float, Field(allow_inf_nan=False)]


class Pooled(BaseModel):
    """The sum of `sums` over the sum of `counts`, or its exponential. Each has an entry a row."""

    sums: list[Finite]
    counts: list[Finite]
    exponential: bool = False


class Combined(BaseModel):
    """The ratio or the difference of two figures of the same rows."""

    operation: Literal["ratio", "difference"]
    left: "Pooled | Combined"
    right: "Pooled | Combined"


ByRow = Pooled | Combined


class Row(BaseModel):
    """One result: a ledger entry, measured on one device."""

    id: str = Field(description="The ledger entry's key, then the device.")
    claim: str
    verdict: Verdict
    measured: Finite | None = None
    expected: str = Field("", description="As the ledger states it; empty if only reported.")
    low: Finite | None = Field(
        default=None, description="The accepted range, with every allowance."
    )
    high: Finite | None = None
    interval: tuple[Finite, Finite] | None = Field(
        default=None, description="The 95 % interval over the slice's rows."
    )
    ties: tuple[Finite, Finite] | None = Field(
        default=None, description="The range that near-ties or rounded terms allow the figure."
    )
    curve: list[tuple[int, Finite]] | None = Field(
        default=None, description="The figure at each sequence length."
    )
    unit: str = "number"
    drift: Finite = Field(default=0, description="How far it may move before --baseline objects.")
    on_miss: str | None = None
    fail_below: Finite | None = None
    kind: Kind = "measurement"
    device: str = "cpu"
    checkpoint: str | None = None
    slice: str | None = None
    of: str | None = None
    basis: str = "ours"
    source: str = ""
    detail: str = Field("", description="The cause of any verdict but a pass.")
    caution: str = ""
    part: str = Field(default="", description='The part of the paper, such as "Claim 1".')
    statement: str = Field(default="", description="The claim in one sentence.")
    covered: str = Field(default="", description='What a check looked at, such as "all 24 rows".')
    core: bool = Field(default=False, description="Whether `-m core` selects it.")
    caution_above: Finite | None = None
    overruled: str = Field(
        default="", description="The ledger's range, where our limit replaced it."
    )
    cannot_fail: bool = Field(
        default=False, description="It holds by construction, so it is not counted as a pass."
    )
    by_row: ByRow | None = Field(
        default=None, description="The sums behind the figure, by which `cl33 compare` pairs it."
    )


class BundleFacts(BaseModel):
    """Which files were audited, and by which ledger."""

    name: str
    ledger: str = Field(
        default="unnamed", description="Reports of one ledger name can be compared."
    )
    ledger_sha256: str = ""
    is_published_release: bool = Field(
        default=False, description="Every file hashed matches our pins."
    )
    repository: str | None = None
    revision: str | None = None
    files: dict[str, str] = Field(default={}, description="The sha256 of each file that was read.")
    unchecked: list[str] = []
    differences_from_pins: list[str] = []
    has_operators: bool = Field(default=True, description="False if every model is a plain one.")


class Training(BaseModel):
    """What a checkpoint says of its training. Runs of one recipe differ only by seed and step."""

    step: int | None = None
    design: str | None = None
    seed: int | None = None
    recipe_sha256: str | None = None


class SliceFacts(BaseModel):
    """The shape and hash of the token ids that were scored."""

    rows: int
    length: int
    sha256: str = Field(description="Of the ids, as little-endian int32.")
    protocol: str


class Passage(BaseModel):
    """The start of a held-out row, and the probe's reading of it."""

    source: str
    ids: list[int]
    predictions: list[int]
    spellings: dict[int, str] = {}


class CoverageEntry(BaseModel):
    """A claim of the paper that no released file can settle."""

    id: str
    claim: str
    reason: str
    needs: str = ""


class Omitted(BaseModel):
    """A ledger entry that bears on a claim's verdict, and that the run's selection left out."""

    key: str
    claim: str
    part: str = ""
    core: bool = False


class ClaimSummary(BaseModel):
    """One claim's verdict, derived from its results by the rule in docs/ci.md."""

    claim: str = Field(description='"Claim 1", "Claim 2", "§3.2" and so on.')
    statement: str
    verdict: ClaimVerdict
    rows: list[str] = Field(description="The ids of the results behind the verdict.")
    caveats: list[str] = Field(
        default=[], description="Why it is not settled, or what limits the verdict."
    )


class Report(BaseModel):
    """The receipt of one run."""

    format: Literal[1] = 1
    summary: list[ClaimSummary] = Field(
        default=[], description="Derived from the rest whenever the report is written or rendered."
    )
    bundle: BundleFacts
    preview: bool = Field(default=False, description="Its figures are of a sample, by `--quick`.")
    rows: list[Row]
    coverage: list[CoverageEntry] = []
    training_controls: TrainingControls | None = Field(
        default=None, description="Recorded small-scale results of ours. Not measured in this run."
    )
    grid_control: dict[str, Finite] = Field(
        default={}, description="Recorded ratios of the §3.2 cuts on a model that needs its scan."
    )
    resumed: dict[str, list[int]] = Field(
        default={}, description="For each pass, the rows that --resume supplied."
    )
    problems: list[str] = Field(default=[], description="Other causes that fail the run.")
    notes: list[str] = []
    left_out: list[str] = Field(
        default=[], description="Results not selected, or skipped for lack of a GPU."
    )
    omitted: list[Omitted] = []
    bindings: dict[str, list[str]] = {}
    training: dict[str, Training] = Field(default={}, description="By the ledger's checkpoint.")
    slices: dict[str, SliceFacts] = {}
    protocol: dict[str, Any] = {}
    passage: Passage | None = None
    witness: dict[str, str] = Field(
        default={}, description="What the release's own scripts printed."
    )
    command: str = ""
    environment: dict[str, str] = {}

    @property
    def ok(self) -> bool:
        return not self.problems and all(row.verdict not in ("fail", "error") for row in self.rows)

    def counts(self, kind: Kind) -> Counter[Verdict]:
        return Counter(row.verdict for row in self.rows if row.kind == kind)


def write_report(report: Report, path: Path) -> None:
    text = json.dumps(report.model_dump(mode="json"), indent=1, ensure_ascii=False, allow_nan=False)
    # A list of sums takes one line, and not one for each row.
    text = re.sub(r'"(sums|counts)": \[\n[^\]]*', lambda found: "".join(found[0].split()), text)
    write_text(path, text + "\n")


def read_report(path: Path) -> Report:
    try:
        data = json.loads(read_text(path, MAX_REPORT_BYTES))
    except (ValueError, RecursionError) as error:
        raise AuditError(f"{path}: not a whole JSON report; cut off, perhaps ({error})") from error
    found = data.get("format") if isinstance(data, dict) else None
    if type(found) is not int:
        raise AuditError(f"{path}: not a cl33 report: it has no format number")
    if found != FORMAT:
        raise AuditError(f"{path}: format {found}: this cl33 reads format {FORMAT}; upgrade it")
    return validate(Report, data, path)
