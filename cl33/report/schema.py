"""The JSON report: a receipt of one run. Every table and page is rendered from it alone."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from cl33.catalogue import ABLATION, CLAIM_1, CLAIM_2, GRID, Kind
from cl33.measure.intervals import ByRow, Finite
from cl33.report.training_results import TrainingControls

SUTHERLAND = (
    "G. Sutherland, One Object: Memory, Navigation, and Reportability in an Operator-Only Language"
    " Model, DOI 10.5281/zenodo.22684392"
)
# What each part of the paper says, in the order in which reports list the parts.
STATEMENTS = {
    CLAIM_1: "The operators are the model's only path to its output",
    CLAIM_2: "A probe reads the text back from the operators",
    GRID: "Cutting the scan or the attention costs what is stated",
    "§5": "The scan is a tape that can be run backwards",
    "§7": "The operators give away more than the prefix predicts",
    "§9": "Context reaches the output through the operators of earlier positions",
    "Stage 4": "The model takes its name from a pinned record",
    "Table 1b": "Bits per byte are on a par with a plain transformer's",
    ABLATION: "Cutting each part costs what is stated",
}
BY_DESIGN = "for this design the ratio is the vocabulary's size over the perplexity"

Verdict = Literal[
    "pass", "fail", "error", "inconclusive", "not-replicated", "reported", "unmeasured"
]
ClaimVerdict = Literal["holds", "does not hold", "not settled", "reported", "unmeasured"]


class Row(BaseModel):
    """One result: a ledger entry, measured on one device."""

    id: str = Field(description="The ledger entry's key, any parameters, and the device.")
    key: str = Field(default="", description="The ledger entry's key.")
    variant: str = Field(default="", description="The parameters of a parametrised test.")
    claim: str
    label: str = Field(default="", description="A few words that name the figure.")
    verdict: Verdict
    meets_claim: bool | None = Field(
        default=None, description="Null if the result is no evidence for or against its claim."
    )
    measured: Finite | None = None
    expected: str = Field(default="", description="What the test was held to, if anything.")
    claimed: str = Field(default="", description="The threshold in the test's body, if it has one.")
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
    decimals: int | None = Field(default=None, description="Those that `cl33 freeze` writes.")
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
    reason: str = ""
    detail: str = Field(default="", description="The cause of any verdict but a pass.")
    raised: str = Field(default="", description="The exception that kept the test from an answer.")
    regression: str = Field(default="", description="How the result is worse than the baseline's.")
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

    @property
    def own_detail(self) -> str:
        """The cause of the verdict, without what the gate has added."""
        return self.detail.removesuffix(f"regression: {self.regression}").removesuffix("; ")

    @property
    def is_unsupported(self) -> bool:
        """Whether the model lacks the part that the test is about."""
        return self.raised in ("Unsupported", "NoRecord")

    @property
    def is_threshold(self) -> bool:
        return (self.low is None) != (self.high is None)

    @property
    def is_frozen_figure(self) -> bool:
        """Whether it holds a model against its own earlier figure, which proves no claim."""
        return self.basis == "frozen" and not (self.is_threshold or self.claimed)

    @property
    def bears_on_claim(self) -> bool:
        return self.meets_claim is not None or bool(self.expected and not self.is_frozen_figure)


class BundleFacts(BaseModel):
    """Which files were audited, and by which ledger."""

    name: str
    ledger: str = Field(
        default="unnamed", description="Reports of one ledger name can be compared."
    )
    ledger_sha256: str = ""
    is_published_ledger: bool = Field(
        default=False, description="The ledger is the one that we ship, with the paper's figures."
    )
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
    centred: bool = Field(default=False, description="With no operators it guesses blindly.")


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
    is_gpt2: bool = Field(default=False, description="The ids are GPT-2's, so it can spell them.")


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
    """One claim's verdict, derived from its results by the rule in docs/reviewers.md."""

    claim: str = Field(description='"Claim 1", "Claim 2", "§3.2" and so on.')
    statement: str
    verdict: ClaimVerdict = Field(description="The first three are PASS, FAIL and NOT SETTLED.")
    known: bool = Field(default=False, description="It fails, but only as its ledger allows.")
    rows: list[str] = Field(description="The ids of the results behind the verdict.")
    caveats: list[str] = Field(
        default=[], description="Why it is not settled, or what limits the verdict."
    )


class Comparison(BaseModel):
    """What `--baseline` found. Results are named by their ids."""

    baseline: str = Field(default="", description="The file's name.")
    compared: int = Field(default=0, description="The measured figures that both runs have.")
    regressions: dict[str, str] = {}
    moved: dict[str, tuple[Finite, Finite]] = Field(
        default={}, description="Each figure that moved too far: what it was, and the tolerance."
    )
    changes: list[str] = Field(default=[], description="These fail nothing.")
    not_compared: list[str] = []
    accept: str = Field(default="", description="The command that writes the baseline again.")


class Report(BaseModel):
    """The receipt of one run."""

    format: Literal[1] = 1
    summary: list[ClaimSummary] = Field(default=[], description="Derived from the rest.")
    needs: dict[str, dict[str, str]] = Field(
        default={}, description="For each part, the essential tests and their labels."
    )
    bundle: BundleFacts
    paper: str = Field(default="", description="The paper that the ledger names, if any.")
    preview: bool = Field(default=False, description="Its figures are of a sample, by `--quick`.")
    rows: list[Row]
    comparison: Comparison | None = None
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
    is_selection: bool = Field(default=False, description="Tests were left out, as by `-k`.")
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
