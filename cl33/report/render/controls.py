"""The recorded training controls as a table, which no reader may take for a result of the run."""

from statistics import fmean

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


def method(recorded: TrainingControls) -> str:
    seeds = min((len(control.runs) for control in recorded.controls.values()), default=0)
    return (
        f"Our own models and protocol, not this bundle's: {recorded.training_tokens:,} tokens each,"
        f" recipe {recorded.recipe_sha256[:12]}. The mean and range of {seeds} seeds."
    )


def table(recorded: TrainingControls) -> list[tuple[str, ...]]:
    """One for each of COLUMNS. Ratios pair the runs of one seed, which saw the same text."""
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
