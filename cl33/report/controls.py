"""Shows the recorded training controls, in words that set them apart from a run's results."""

from statistics import fmean

from cl33.catalogue import CLAIM_1, GRID
from cl33.report.document import Block, Paragraph, Table
from cl33.report.schema import Report
from cl33.report.training_results import TrainingControls

HEADING = "Training controls: recorded at small scale, not measured in this run"
COLUMNS = ("model", "parameters", "perplexity", "over the whole model")
DESIGNS = {
    "whole": "the whole model",
    "no_tower": "no tower",
    "identity_scan": "identity scan",
    "plain": "a transformer",
}


def _spread(values: list[float], digits: int, unit: str = "") -> str:
    mean, low, high = (f"{how(values):.{digits}f}" for how in (fmean, min, max))
    return f"{mean}{unit} ({low} to {high})"


def _range(values: list[float], unit: str = "") -> str:
    return f"{min(values):,.0f}{unit} to {max(values):,.0f}{unit}"


def blocks(recorded: TrainingControls) -> list[Block]:
    seeds = min((len(control.runs) for control in recorded.controls.values()), default=0)
    method = (
        f"Our own models and protocol, not this bundle's: {recorded.training_tokens:,} tokens each,"
        f" recipe {recorded.recipe_sha256[:12]}. The mean and range of {seeds} seeds."
    )
    return [Paragraph(method), Table(COLUMNS, _lines(recorded))]


def _lines(recorded: TrainingControls) -> list[tuple[str, ...]]:
    """Each line has a cell for each of COLUMNS. A ratio pairs two runs of the same seed."""
    controls = recorded.controls.items()
    whole = {run.seed: run for _, one in controls if one.design == "whole" for run in one.runs}
    lines: list[tuple[str, ...]] = []

    def add(label: str, parameters: int, perplexities: dict[int, float], is_base: bool) -> None:
        ratios = [
            ppl / whole[seed].perplexity for seed, ppl in perplexities.items() if seed in whole
        ]
        ratio = _spread(ratios, 3, "×") if ratios and not is_base else "-"
        if perplexities:
            lines.append((label, f"{parameters:,}", _spread([*perplexities.values()], 1), ratio))

    for name, one in controls:
        label = f"{name}, {DESIGNS.get(one.design, one.design)}"
        add(label, one.parameters, {r.seed: r.perplexity for r in one.runs}, one.design == "whole")
        pinned = {r.seed: r.scan_pinned_perplexity for r in one.runs if r.scan_pinned_perplexity}
        add(f"{name}, scan pinned after training", one.parameters, pinned, False)
    return lines


def for_scale(report: Report, part: str) -> str:
    """Returns what our recorded small models give for Claim 1 or §3.2, if the report has that.

    For Claim 1 it shows how much the ratio owes to a model's seed and design. Models with no tower
    are left out, because they are far worse than the others to begin with.
    """
    recorded, ratios = report.training_controls, report.grid_control
    if part == GRID and ratios.keys() >= {"scan_pinned", "scan_shuffled"}:
        return (
            "For scale, on our model that navigates by its scan: held still"
            f" {ratios['scan_pinned']:,.0f}×, shuffled {ratios['scan_shuffled']:,.0f}×."
        )
    controls = recorded.controls.values() if recorded else ()
    measured = [
        (run.perplexity, run.ops_off_perplexity, run.mean_ablated_perplexity)
        for control in controls
        for run in control.runs
        if control.design != "no_tower" and run.ops_off_perplexity and run.mean_ablated_perplexity
    ]
    if part != CLAIM_1 or not measured:
        return ""
    native = [native for native, _, _ in measured]
    zeroed = [zeroed / native for native, zeroed, _ in measured]
    averaged = [averaged / native for native, _, averaged in measured]
    return (
        f"For scale, recorded earlier on {len(measured)} small models of our own (perplexity"
        f" {_range(native)}): zeroing Bs cost {_range(zeroed, '×')}, and replacing it by its mean"
        f" cost {_range(averaged, '×')}."
    )
