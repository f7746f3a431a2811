"""The files are the ones that the manifest lists, and have the shapes that the ledger gives.

The model card lists the release's files with their steps and sizes, and points to `SHA256SUMS`.
Every file is verified before it is loaded, whichever test asks for it first.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from cl33.api import claim, sizes

if TYPE_CHECKING:
    from cl33.api import Bundle, Expected, Slice, Subject

PART = "Files"


@claim("integrity.manifest", PART, "file", kind="integrity", excusable=False, limit=0)
def test_file_is_as_the_manifest_lists_it(bundle: Bundle, expected: Expected) -> None:
    """Each file has the hash that the manifest lists, and the manifest leaves no file out."""
    if name := expected.entry.of:
        bundle.tree.verified(name)  # This raises, with the cause, unless the bytes match.
    differences = [] if name else bundle.tree.unlisted()
    expected.check(len(differences), "; ".join(map(str, differences)))


@claim(
    "integrity.slice", PART, "slice", kind="integrity", excusable=False, limit={"repeated_rows": 0}
)
def test_slice_has_its_shape(bundle: Bundle, rows: Slice, expected: Expected) -> None:
    """A slice has the stated numbers of rows, tokens and sources, and no row twice."""
    caution = bundle.overlap(rows) if expected.of == "repeated_rows" else ""
    expected.check(expected.choose(sizes.SLICE)(rows), rows.name, caution)


@claim(
    "integrity.ids", PART, "ids beyond the vocabulary", kind="integrity", excusable=False, limit=0
)
def test_no_id_lies_beyond_the_vocabulary(subject: Subject, expected: Expected) -> None:
    """Every token of a slice is in the model's vocabulary."""
    beyond = subject.slice.ids >= subject.model.vocab_size
    expected.check(int(beyond.sum()), f"{subject.slice.name} holds id {subject.slice.ids.max()}")


@claim("integrity.checkpoint", PART, "checkpoint", kind="integrity", excusable=False)
def test_checkpoint_has_its_step_and_size(subject: Subject, expected: Expected) -> None:
    """A checkpoint has the stated step, parameter count and vocabulary."""
    expected.check(expected.choose(sizes.CHECKPOINT)(subject), subject.weights.name)


@claim(
    "integrity.finite",
    PART,
    "weights that are not finite",
    kind="integrity",
    excusable=False,
    limit={"": 0},  # In this form a ledger may make it a caution, though it cannot raise it.
)
def test_no_weight_is_nan_or_infinite(subject: Subject, expected: Expected) -> None:
    """Every weight of the model and of its probe is a finite number."""
    weights = subject.weights
    files = [weights.checkpoint, *([weights.probe_checkpoint] if weights.probe_file else [])]
    broken = [f"{file.name}: {tensor}" for file in files for tensor in file.not_finite()]
    expected.check(len(broken), ", ".join(broken[:3]))


@claim(
    "integrity.causal",
    PART,
    "later tokens leak back",
    kind="integrity",
    excusable=False,
    limit=1e-4,
)
def test_the_model_is_causal(subject: Subject, expected: Expected) -> None:
    """No position sees a later token, without which a perplexity means nothing."""
    expected.check(subject.future_leak(), "changing later tokens changes earlier outputs")


@claim("integrity.probe", PART, "probe", kind="integrity", excusable=False)
def test_probe_fits_the_record(subject: Subject, expected: Expected) -> None:
    """The probe has the stated shape, and takes as many inputs as the record has."""
    expected.check(expected.choose(sizes.PROBE)(subject))
