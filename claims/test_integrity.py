"""The files are the ones that the manifest lists, and have the shapes that the ledger gives.

Every file is verified before it is loaded, whichever test asks for it first.
"""

from functools import partial

from cl33.api import claim, measured, sizes

check = partial(claim, part="Files", kind="integrity", excusable=False)


@check("integrity.manifest", label="file")
def test_file_is_as_the_manifest_lists_it(bundle, expected):
    """Each file has the hash that the manifest lists, and the manifest leaves no file out."""
    if name := expected.entry.of:
        bundle.tree.verified(name)  # This raises, with the cause, unless the bytes match.
    unlisted = [] if name else bundle.tree.unlisted()
    assert measured(len(unlisted)) == 0, "; ".join(map(str, unlisted))


@check("integrity.slice", label="slice")
def test_slice_has_the_stated_shape(bundle, rows, expected):
    """A slice has the stated numbers of rows, tokens and sources, and no row twice."""
    size = expected.choose(sizes.SLICE)(rows)
    if expected.of == "repeated_rows":
        size = measured(size, caution=bundle.overlap(rows))
        if expected.entry.range or expected.entry.caution_above is None:
            assert size == 0, rows.name
            return
    assert size == expected, rows.name


@check("integrity.ids", label="ids beyond the vocabulary")
def test_no_id_lies_beyond_the_vocabulary(subject, rows):
    """Every token of a slice is in the model's vocabulary."""
    beyond = int((rows.ids >= subject.model.vocab_size).sum())
    assert measured(beyond) == 0, f"{rows.name} holds id {rows.ids.max()}"


@check("integrity.checkpoint", label="checkpoint")
def test_checkpoint_has_the_stated_step_and_size(subject, expected):
    """A checkpoint has the stated step, parameter count and vocabulary."""
    assert expected.choose(sizes.CHECKPOINT)(subject) == expected, subject.weights.name


@check("integrity.finite", label="weights that are not finite")
def test_no_weight_is_nan_or_infinite(subject):
    """Every weight of the model and of its probe is a finite number."""
    weights = subject.weights
    files = [weights.checkpoint, *([weights.probe_checkpoint] if weights.probe_file else [])]
    broken = [f"{file.name}: {tensor}" for file in files for tensor in file.not_finite()]
    assert measured(len(broken)) == 0, ", ".join(broken[:3])


@check("integrity.causal", label="later tokens leak back")
def test_a_plain_models_later_tokens_move_logits_at_most_1e_4(subject):
    """No position sees a later token, without which a perplexity means nothing."""
    assert measured(subject.future_leak()) <= 1e-4


@check("integrity.probe", label="probe")
def test_probe_has_the_stated_shape(subject, expected):
    """The probe has the stated shape, and takes as many inputs as the record has."""
    assert expected.choose(sizes.PROBE)(subject) == expected
