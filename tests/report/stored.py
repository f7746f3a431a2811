"""Reports of runs that we cannot make here. The figures are made up, and the judging is real."""

import json
import math

from cl33.api import Figure, open_bundle
from cl33.audit.assertions import Expected
from cl33.audit.results import result_of
from cl33.audit.state import State
from cl33.bundle.ledger import published_release
from cl33.report.schema import BundleFacts, Report
from tests.support import ROOT, cl33

UNITS = {"native_ppl": "perplexity", "ops_off_ppl": "perplexity", "ratio": "ratio", "cut": "ratio"}
UNITS |= {"no_bypass": "logits", "causal": "logits", "record_only": "logits"}


def released():
    """Our first reference model, which misses 100×, as release 0.1.0 reported it."""
    return json.loads((ROOT / "tests" / "released" / "report-0.1.0.json").read_text("utf-8"))


def judged(case, figure):
    """Returns the result of a test that compares this figure, or that raises it."""
    expected, error = Expected(case), figure
    if not isinstance(figure, BaseException):
        if limit := case.claim.threshold:
            expected.record(figure)
            expected.bounds.append((limit, held := limit.covers(figure, figure)))
        else:
            held = figure == expected
        error = None if held else AssertionError()
    return result_of(expected, judged, error, is_preview=False)


def published(**figures):
    """A run on the published release that meets every figure, but for those given by their keys.

    None stands for an entry that the ledger lacks.
    """
    state, rows = State(open_bundle("published"), ["cpu"]), []
    for case in state.cases:
        low, high = (case.held_to(case.claim.threshold, case.claim.unit) or (0, 0))[:2]
        met = 1.1 * low if math.isinf(high) else 0 if math.isinf(low) else (low + high) / 2
        figure = figures.get(case.key, met)
        if isinstance(figure, int | float):
            figure = Figure(figure, UNITS.get(case.claim.name.partition(".")[2], case.claim.unit))
        if figure is not None and not case.is_study:
            rows.append(judged(case, figure))
    release = published_release()
    bundle = BundleFacts(
        name="published",
        is_published_ledger=True,
        is_published_release=True,
        repository=release.repository,
        revision=release.revision,
        files={name: pin.sha256 for name, pin in release.files.items()},
    )
    report = Report(
        bundle=bundle,
        rows=rows,
        paper=state.bundle.ledger.paper.citation,
        needs=state.plan({}).needs,
    )
    return report.model_dump(mode="json") | {"environment": {"torch": "2.13.0"}}


def edited(report, **changes):
    """Each keyword is an entry's key, with a dict of new fields."""
    for row in report["rows"]:
        row |= changes.pop(row["id"].removesuffix("-cpu"), {})
    assert not changes
    return report


def shown(report, folder, *arguments):
    """Runs `cl33 report`. The result's `report` is the copy that the command writes."""
    (folder / "in.json").write_text(json.dumps(report), "utf-8")
    result = cl33("report", folder / "in.json", "--claims-json", folder / "out.json", *arguments)
    assert result.code == 0, result.err
    result.report = json.loads((folder / "out.json").read_text("utf-8"))
    return result


def verdicts(result):
    return {one["claim"]: one["verdict"] for one in result.report["summary"]}
