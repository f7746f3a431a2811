"""The files are the ones that the manifest lists, and have the shapes that the ledger gives."""

from pytest import mark

from cl33.api import Bundle, Expected, Slice, Subject
from cl33.runtime import sizes


@mark.claim("integrity.manifest")
def test_file_is_as_the_manifest_lists_it(bundle: Bundle, expected: Expected) -> None:
    if name := expected.entry.of:
        bundle.tree.verified(name)  # raises, with the cause, unless the bytes match
    differences = [] if name else bundle.tree.unlisted()
    expected.check(len(differences), "; ".join(map(str, differences)))


@mark.claim("integrity.slice")
def test_slice_has_its_shape(rows: Slice, expected: Expected) -> None:
    expected.check(expected.choose(sizes.SLICE)(rows), rows.name)


@mark.claim("integrity.ids")
def test_no_id_lies_beyond_the_vocabulary(subject: Subject, expected: Expected) -> None:
    beyond = subject.slice.ids >= subject.model.vocab_size
    expected.check(int(beyond.sum()), f"{subject.slice.name} holds id {subject.slice.ids.max()}")


@mark.claim("integrity.checkpoint")
def test_checkpoint_has_its_step_and_size(subject: Subject, expected: Expected) -> None:
    expected.check(expected.choose(sizes.CHECKPOINT)(subject), subject.weights.name)


@mark.claim("integrity.finite")
def test_no_weight_is_nan_or_infinite(subject: Subject, expected: Expected) -> None:
    weights = subject.weights
    files = [weights.checkpoint, *([weights.probe_checkpoint] if weights.probe_file else [])]
    broken = [f"{file.name}: {tensor}" for file in files for tensor in file.not_finite()]
    expected.check(len(broken), ", ".join(broken[:3]))


@mark.claim("integrity.probe")
def test_probe_fits_the_record(subject: Subject, expected: Expected) -> None:
    expected.check(expected.choose(sizes.PROBE)(subject))
