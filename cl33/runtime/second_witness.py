"""Which of the release's scripts speaks to which slice, and how its figures compare with ours."""

from cl33.binding.search.scripts import readout_flags
from cl33.bundle.tree import File
from cl33.errors import AuditError, Unsupported
from cl33.measure.figure import Figure
from cl33.runtime.subject import Subject
from cl33.witness.code import BOTTLENECK_SCRIPT, READOUT_SCRIPT, Code
from cl33.witness.printout import LABELS, read_figure
from cl33.witness.process import run_script


class Witness:
    """`outputs` keeps what each command printed, so that a script runs once."""

    def __init__(self, subject: Subject, outputs: dict[str, str], wanted: bool) -> None:
        self.subject, self.outputs, self.wanted = subject, outputs, wanted
        self.decodes = subject.slice.sources is not None

    def figure(self, name: str) -> Figure:
        """The author's figure as printed: native_ppl, ops_off_ppl, ratio, top1, or a source."""
        if not self.wanted and self._binds():
            raise Unsupported("the author's scripts double the time; pass --witness to run them")
        weights = self.subject.weights
        if not isinstance(checkpoint := weights.source, File):
            raise Unsupported("a model on the Hub has no scripts")
        rows = File(checkpoint.tree, self.subject.slice.name)
        files = [checkpoint, rows, *filter(None, [weights.probe_file] if self.decodes else [])]
        script = READOUT_SCRIPT if self.decodes else BOTTLENECK_SCRIPT
        command = f"{script} on {checkpoint.name} and {rows.name}"
        if command not in self.outputs:
            code = Code(checkpoint.tree, weights.settings.trust_code)
            arguments = ["--ckpt", checkpoint.name, "--slice", rows.name]
            if self.decodes:
                arguments = ["--heldout", rows.name, *readout_flags(code, checkpoint, files[-1])]
            self.outputs[command] = run_script(code, script, files, arguments)
        return read_figure(self.outputs[command], name, self.subject.slice.source_names)

    def disagreement(self) -> Figure:
        """The largest relative gap between our figures and the script's, beyond its rounding."""
        names = self.subject.slice.source_names if self.decodes else list(LABELS)
        theirs = [self.figure(name) for name in names]
        if not self._binds():
            raise Unsupported("we could not bind the model, so we have no figure to compare")
        if self.decodes:
            ours = [self.subject.decode().of_source(name).top1 for name in names]
        else:
            native, off = self.subject.score().perplexity, self.subject.score("ops_off").perplexity
            ours = [native, off, off / native]
        gaps = (
            mine.distance(*other.reach) / max(other, 1)
            for mine, other in zip(ours, theirs, strict=True)
        )
        return Figure(max(gaps, key=lambda gap: (gap != gap, gap)), "gap")

    def _binds(self) -> bool:
        try:
            return bool(self.subject.probe if self.decodes else self.subject.model)
        except AuditError:
            return False
