"""The inversion, tape and lens studies as functions of a subject, with cached results."""

import numpy as np
from torch import Tensor

from cl33 import paths
from cl33.bundle.release import VOCABULARY
from cl33.errors import AuditError, Unsupported
from cl33.measure.decoding import DECODING, decode_rows
from cl33.measure.figure import Figure, Sums
from cl33.oplm.record import Record
from cl33.runtime.subject import Subject
from cl33.runtime.vocabulary import require_gpt2
from cl33.studies import inversion, lens, tape
from cl33.text.byte_counts import characters_spelt

# The lens takes evenly spaced rows of a slice, at most this many.
LENS_ROWS = 12
# The gradient is checked against finite differences on this many of those rows.
CHECKED_ROWS = 3


def substitutions(subject: Subject) -> dict[str, Figure]:
    def read(texts: Tensor) -> Sums:
        texts = texts.to(subject.device)
        return decode_rows(subject.probe, subject.weights.probe.emit(texts), texts)

    def measure(batch: list[int]) -> Sums:
        return np.stack([inversion.substitute(ids, row, read) for row in batch])

    ids = subject.cpu_ids
    counts = subject.passes.table(subject.slice, DECODING + "substitutions", measure)
    return inversion.substitution_rates(counts)


def verbatim_characters(subject: Subject) -> Figure:
    """The separator and any added token count as no characters."""
    size = subject.model.vocab_size
    if (own := subject.tokenizer) is not None:
        lengths = np.zeros(size, np.int64)
        tokens = np.unique(subject.cpu_ids)
        lengths[tokens] = characters_spelt(tokens.tolist(), own)
    else:
        require_gpt2(subject.passes, assume=True)
        lengths = np.pad(np.load(paths.TOKEN_CHARACTERS), (0, size - VOCABULARY))
    return inversion.verbatim_characters(subject.decode(), lengths)


def reversal(subject: Subject) -> tape.Tape:
    subject.weights.require_record()
    model = subject.model

    def measure(batch: list[int]) -> Sums:
        ids = subject.batch(batch)[:, :-1][:, : tape.MAX_LENGTH]
        return tape.tape_row(model.rotors(model.emit(ids)))

    if subject.slice.ids.shape[1] < 2:
        raise Unsupported("rows of one id have no tape")
    return tape.Tape(subject.passes.table(subject.slice, "tape", measure))


def lens_share(subject: Subject, part: str) -> Figure:
    """Returns the share of the sensitivity that lies in one stream, or in one band of distances."""
    if part not in (names := (*Record._fields, *lens.DISTANCES)):
        raise AuditError(f"the lens has no {part}; it has {', '.join(names)}")
    subject.weights.require_record()
    if subject.slice.ids.shape[1] < 3:
        raise Unsupported("rows of two ids are too short for the lens")
    subject.require_assumptions()
    step = -(-len(subject.slice.ids) // LENS_ROWS)
    some = subject.on(
        subject.passes.results.once(("lens rows", subject.slice), lambda: subject.slice.every(step))
    )

    def measure(batch: list[int]) -> Sums:
        return lens.lens_rows(some.model, some.batch(batch), batch, check=batch[0] < CHECKED_ROWS)

    sums = some.passes.results.once(
        ("lens sums", some.slice), lambda: some.passes.table(some.slice, "lens", measure)
    )
    if part not in (figures := lens.lens_figures(sums, some.slice.ids.shape[1] - 1)):
        raise Unsupported("the rows are too short to have that distance")
    return figures[part]
