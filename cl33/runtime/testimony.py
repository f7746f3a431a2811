"""Chooses the runs of a release's script on which figures and proofs rest."""

from functools import cached_property

from cl33.bundle.privacy import without_folders
from cl33.bundle.slices import Slice
from cl33.bundle.tree import File
from cl33.errors import AuditError
from cl33.foreign.witness.code import Code
from cl33.foreign.witness.run import Run
from cl33.foreign.witness.script import SAMPLE_LENGTHS, Script, part_of
from cl33.runtime.script_faults import problem_of
from cl33.runtime.script_wikitext import run_on_wikitext

# A script is simply run on the whole of a slice that has at most this many tokens.
SMALL_SLICE = 4096
MAX_KEPT_CHARACTERS = 20_000


class JudgedScript(Script):
    def __init__(self, code: Code, name: str, files: list[File]) -> None:
        super().__init__(code, name, files)
        self.outputs: dict[str, str] = {}  # What it printed on whole slices, for the report.

    def testimony(self, rows: Slice) -> Run:
        """Returns a run whose figures are to be judged. It raises if the run has a problem."""
        run = self.run(rows)
        output = without_folders(run.output + run.ending.cause, {self.code.folder: "."})
        title = f"{self.name} on {self.files[0].name} and {rows.name}"
        self.outputs[title] = output[-MAX_KEPT_CHARACTERS:]
        if problem := problem_of(run):
            raise problem
        return run

    def known_problem(self, rows: Slice) -> AuditError | None:
        """Returns the problem of its run on these rows, if there has been one."""
        return problem_of(run) if (run := self.finished(rows)) else None

    def truth(self, rows: Slice) -> Run:
        """Returns a run to prove our path against: on one of the script's batches, at full length.

        A run on the first few ids of every row shows that batch, and that the script scores every
        row and prints what it computes. At any doubt, it is run on the whole slice.
        """
        if rows.ids.size > SMALL_SLICE and not self.finished(rows):
            starts = rows.ids[:, : SAMPLE_LENGTHS[-1] + 1 - self.decodes]
            survey = self.run(Slice(f"the starts of {rows.name}", starts, rows.sources))
            if not problem_of(survey):
                largest = max(survey.batches, key=lambda one: len(one.rows))
                batch = part_of(rows, list(largest.rows))
                if len((run := self.run(batch)).whole_rows) == len(batch.ids):
                    return run
        return self.run(rows)

    @property
    def why_unusable(self) -> AuditError:
        """For a script that scores no row of any sample."""
        return AuditError(str(problem_of(self.run(self.samples[0]))))

    @cached_property
    def wikitext(self) -> Slice | str:
        return run_on_wikitext(self)
