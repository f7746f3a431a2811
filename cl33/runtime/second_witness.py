"""Gets figures from the release's own scripts, and compares ours with them."""

from contextlib import suppress

from cl33.bundle.tree import File
from cl33.errors import AuditError, Unsupported
from cl33.foreign.witness.code import BOTTLENECK_SCRIPT, READOUT_SCRIPT, Code
from cl33.foreign.witness.printout import LABELS, read_figure, shows
from cl33.foreign.witness.process import Testimony, run_script
from cl33.measure.figure import Figure, Unit
from cl33.runtime.subject import Subject

UNITS: dict[str, Unit] = {name: unit for name, (_, unit) in LABELS.items()} | {"ce_bits": "bits"}


class Witness:
    """Runs the author's script for a subject's slice, at most once.

    The script runs if it is `wanted`, or if we cannot bind the model. `outputs` receives what it
    printed, for the report.
    """

    def __init__(self, subject: Subject, outputs: dict[str, str], wanted: bool) -> None:
        self.subject, self.outputs, self.wanted = subject, outputs, wanted
        self.decodes = subject.slice.sources is not None
        self.script = READOUT_SCRIPT if self.decodes else BOTTLENECK_SCRIPT

    def figure(self, name: str) -> Figure:
        """Returns native_ppl, ops_off_ppl, ratio, top1, top5, ce_bits, or a source's top-1.

        It is computed from the script's tensors. What the script prints is used where those were
        not seen, or where it shows that the script computes the figure in another way.
        """
        has_run = self.subject.slice.name in self.subject.weights.testimonies
        if not (self.wanted or has_run) and self._binds():
            raise Unsupported("the author's scripts double the time; pass --witness to run them")
        output, figures, aligned = self._testimony()
        computed = Figure(figures[name], UNITS.get(name, "rate")) if name in figures else None
        if computed is not None and self._is_printed(name, output, figures):
            return computed
        with suppress(Unsupported):
            return read_figure(output, name, self.subject.slice.source_names)
        if computed is not None and (aligned or shows(output, figures["top1"])):
            return computed
        ending = output.splitlines()[-2:] if "(exit status" in output else []
        raise Unsupported(" ".join([f"{self.script} gave no {name}", *ending]))

    def ours(self, name: str) -> Figure:
        """Returns our own figure of the same name."""
        subject = self.subject
        if name == "ratio":
            return subject.ratio("ops_off")
        if name in LABELS:
            return subject.score(name.removesuffix("_ppl")).perplexity
        if name in subject.slice.source_names:
            return subject.decode().of_source(name).top1
        total: Figure = getattr(subject.decode(), name)
        return total

    def disagreement(self) -> Figure:
        """Returns the largest relative gap between our figures and the script's, beyond ties."""
        names = self.subject.slice.source_names if self.decodes else list(LABELS)
        theirs = [self.figure(name) for name in names]
        if not self._binds():
            raise Unsupported("we could not bind the model, so we have no figure to compare")
        gaps = map(relative_gap, map(self.ours, names), theirs)
        return Figure(max(gaps, key=lambda gap: (gap != gap, gap)), "gap")

    def _is_printed(self, name: str, output: str, figures: dict[str, float]) -> bool:
        """Whether the script's output shows the figure that we computed from its tensors."""
        if name not in LABELS:
            return shows(output, figures[name])
        # We took the lower loss for the native one, so check that the printed labels agree.
        with suppress(Unsupported):
            low, high = read_figure(output, "native_ppl").span
            if low <= figures["ops_off_ppl"] <= high and not low <= figures["native_ppl"] <= high:
                return False
        return shows(output, figures["native_ppl"]) and shows(output, figures["ops_off_ppl"])

    def _testimony(self) -> Testimony:
        weights = self.subject.weights
        if not isinstance(checkpoint := weights.source, File):
            raise Unsupported("a model on the Hub has no scripts")
        rows = File(checkpoint.tree, self.subject.slice.name)
        files = [checkpoint, *filter(None, [weights.probe_file] if self.decodes else [])]
        if rows.name not in rows.tree.hashes:
            raise Unsupported(f"{rows.name} is no file of the release")
        if rows.name not in weights.testimonies:
            code = Code(checkpoint.tree, weights.settings.trust_code)
            weights.testimonies[rows.name] = run_script(
                code, self.script, files, rows, weights.device
            )
        testimony = weights.testimonies[rows.name]
        self.outputs[f"{self.script} on {checkpoint.name} and {rows.name}"] = testimony.output
        return testimony

    def _binds(self) -> bool:
        try:
            return bool(self.subject.probe if self.decodes else self.subject.model)
        except AuditError:
            return False


def relative_gap(ours: Figure, theirs: Figure) -> float:
    """Allows for the rounding of a printed figure, and for positions at which tokens tie."""
    return ours.distance(*theirs.span) / max(theirs, 1)
