"""One of a release's two scripts, run on any rows that we choose."""

import gc
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from cl33.bundle.privacy import without_folders
from cl33.bundle.slices import Slice, read_slice
from cl33.bundle.tree import File
from cl33.errors import AuditError
from cl33.foreign.witness.code import READOUT_SCRIPT, Code
from cl33.foreign.witness.faults import problem_of
from cl33.foreign.witness.following import Ending, follow
from cl33.foreign.witness.observer import Observer
from cl33.foreign.witness.run import Run
from cl33.memo import is_caching

RELEASE_SLICES = {".npy": "eval_slice_prose_val.npy", ".npz": "eval_slice_invert_heldout.npz"}
# A prime length cannot be mistaken for one of the model's own sizes among a call's arguments.
SAMPLE_LENGTHS = (131, 61, 29, 13)
SAMPLE_ROWS = 4
MADE_UP_IDS = 32
# A run on more tokens than this is announced.
LONG_RUN = 16_384
# A script is simply run on the whole of a slice that has at most this many tokens.
SMALL_SLICE = 4096
MAX_KEPT_CHARACTERS = 20_000


class Script:
    """`files` are the checkpoint and, for the readout script, the probe."""

    def __init__(self, code: Code, name: str, files: list[File], printed: dict[str, str]) -> None:
        self.code, self.name, self.files, self.decodes = code, name, files, name == READOUT_SCRIPT
        self.printed = printed  # It gets what the script prints on whole slices, for the report.
        self.runs: dict[tuple[object, ...], Run] = {}

    def _made_up(self, seed: int) -> Slice:
        shape = (6, SAMPLE_LENGTHS[-1] + 1 - self.decodes)
        ids = np.random.default_rng(seed).integers(MADE_UP_IDS, size=shape, dtype=np.int32)
        return Slice("made-up ids", ids, np.full(len(ids), "sample") if self.decodes else None)

    @cached_property
    def stored(self) -> Slice:
        """The release's own slice of this kind, else the first that is listed, else made-up ids."""
        tree, suffix = self.files[0].tree, ".npz" if self.decodes else ".npy"
        names = sorted(name for name in tree.hashes if name.endswith(suffix))
        name = RELEASE_SLICES[suffix] if RELEASE_SLICES[suffix] in names else next(iter(names), "")
        try:
            return read_slice(tree.verified(name), name)
        except AuditError:  # The slice's own tests report the fault.
            return self._made_up(1)

    @cached_property
    def samples(self) -> list[Slice]:
        """Rows to fit our path on, the cheapest first. A script may insist on the stored shape.

        They are the stored text, cut elsewhere and partly redrawn, so the proof is on other rows.
        """
        ids = np.roll(self.stored.ids, self.stored.ids.size // 2 + 1)
        ids[:, ::8] = np.random.default_rng(0).choice(ids.ravel(), ids[:, ::8].shape)
        whole = Slice("a sample", ids, self.stored.sources)
        few = part_of(whole, list(range(min(len(ids), 1 if self.decodes else SAMPLE_ROWS))))
        length = next((one for one in SAMPLE_LENGTHS if one < ids.shape[1] - 1), ids.shape[1])
        short = replace(few, ids=few.ids[:, : length + 1 - self.decodes])
        return [short, few, self._made_up(0), whole]

    def fitting_runs(self) -> Iterator[Run]:
        """Yields its runs on short and on whole rows. The other samples are for when both fail."""
        usable: list[Run] = []
        for place, run in enumerate(map(self.run, self.samples)):
            if len(run.whole_rows) and run not in usable:
                usable.append(run)
                yield run
            if place and usable:
                return

    def finished(self, rows: Slice) -> Run | None:
        return self.runs.get(key_of(rows))

    def run(self, rows: Slice) -> Run:
        """Runs the script to its end, once for each slice."""
        if not self.finished(rows):
            self.runs[key_of(rows)] = self._new_run(rows)
        return self.runs[key_of(rows)]

    def _new_run(self, rows: Slice) -> Run:
        if rows.ids.size > LONG_RUN:
            print(f"\ncl33: running {self.name} on {rows.name}", file=sys.stderr)
        seen = Observer(torch.from_numpy(rows.ids).long(), self.decodes)
        sources = (np.flatnonzero(rows.sources == name) for name in rows.source_names)
        seen.groups = tuple(map(torch.from_numpy, sources))
        return Run(self.name, rows, seen, self.follow(rows, seen))

    def checked_run(self, rows: Slice) -> Run:
        """Returns a run whose figures are to be judged. It raises if the run has a problem."""
        run = self.run(rows) if is_caching() or self.chose(rows) else self._new_run(rows)
        output = without_folders(run.output + run.ending.cause, {self.code.folder: "."})
        title = f"{self.name} on {self.files[0].name} and {rows.name}"
        self.printed.setdefault(title, output[-MAX_KEPT_CHARACTERS:])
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

    def chose(self, rows: Slice) -> bool:
        """Whether the script cut these rows itself, as in its WikiText mode."""
        return bool((run := self.finished(rows)) and run.chose_its_text)

    def follow(self, rows: Slice | None, observer: Observer) -> Ending:
        ending = follow(self.code.reimported(), self.name, self.files, rows, observer)
        is_large, observer.table = observer.table.numel() > 1e6, torch.empty(0, 0)
        if is_large:  # A script's globals refer to each other, and hold its model.
            gc.collect()
        return ending


def key_of(rows: Slice) -> tuple[object, ...]:
    return rows.sha256, rows.ids.shape, *(() if rows.sources is None else rows.sources)


def part_of(rows: Slice, some: list[int]) -> Slice:
    sources = None if rows.sources is None else rows.sources[some]
    return Slice(f"a part of {rows.name}", rows.ids[some], sources)
