"""Binds a foreign probe: as the readout script runs it or, with no script, from its file."""

from itertools import permutations, product

import torch
from torch import Tensor

from cl33.bundle.checkpoints import Checkpoint, leaves
from cl33.errors import AuditError, IntegrityError
from cl33.foreign.search import Ambiguous, Mismatch, activation
from cl33.foreign.search.model import ForeignModel, capture
from cl33.foreign.search.runner import sample_ids
from cl33.foreign.search.stage import Stage, Stages
from cl33.foreign.search.streams import Stream
from cl33.foreign.witness.code import READOUT_SCRIPT
from cl33.foreign.witness.following import follow
from cl33.foreign.witness.probe_calls import ProbeRecorder, ReplayedProbe, Value
from cl33.foreign.witness.run import PROBE_AGREEMENT
from cl33.foreign.witness.script import Script
from cl33.measure.assumptions import REPEATABLE
from cl33.measure.protocol import BoundProbe
from cl33.models.config import ProbeConfig
from cl33.oplm.algebra import COEFFICIENTS
from cl33.oplm.probe import ACTIVATIONS, Probe
from cl33.oplm.record import Record

# Relative to the largest entry. Rounding to float16 changes a value by up to 5e-4 of itself.
SAME_VALUES = 1.5e-3
NOT_THE_RECORD = f"{READOUT_SCRIPT} feeds the probe something other than the record alone"


def probe_from_script(model: ForeignModel, stages: Stages, script: Script) -> BoundProbe:
    for sample in script.samples:
        recorder = ProbeRecorder(torch.from_numpy(sample.ids).long())
        ending = follow(script.code.reimported(), script.name, script.files, sample, recorder)
        if logits := recorder.logits:
            break
    else:
        raise AuditError(f"{script.name} could not be followed ({ending.cause or 'no logits'})")
    # One call of the probe holds either the first or the last positions that were scored.
    count = min(sample.ids.shape[1], logits.tensor.shape[:-1].numel())
    for row, part in zip(recorder.rows, (slice(count), slice(-count, None)), strict=True):
        if found := _replayed(model, stages, logits, recorder.ids[row : row + 1, :-1], part):
            break
    else:
        raise AuditError(f"{NOT_THE_RECORD}, as far as we can tell")
    probe, stage = found
    pairs = [pair for pair in zip(stage, model.stage, strict=True) if pair[0] != pair[1]]
    forms = [form for some in stages.forms for form in some]
    for captured, used in pairs:
        is_earlier = forms.index(captured) > forms.index(used)
        if is_earlier and _is_discarded(model, captured, used):
            raise AuditError(
                f"{script.name} captures {captured}, most of which the record discards"
            )
    other = "; ".join(f"{captured}, not {used}" for captured, used in pairs)
    return BoundProbe(
        probe,
        lambda ids: Record(*capture(model.runner, ids, stage)),
        f"the probe is the script's own ({', '.join(probe.layers)}), and reads the record alone",
        other and f"the probe reads another form of the record than Claim 1 tests: {other}",
    )


def _is_discarded(model: ForeignModel, captured: Stream, used: Stream) -> bool:
    """Whether the form that the probe reads is quantised or masked before the readout gets it."""
    ids = sample_ids(2, 9, model.vocab_size, model.runner.device)

    def nudge(tensor: Tensor) -> None:
        values = captured.read(tensor, *ids.shape)
        captured.write(tensor, values + 0.01 * values.roll(1, -1))

    (before,) = capture(model.runner, ids, [used])
    (after,) = capture(model.runner, ids, [used], [(captured.site, nudge)])
    return bool((before == after).float().mean() > 0.5)


def _replayed(
    model: ForeignModel, stages: Stages, logits: Value, row: Tensor, part: slice
) -> tuple[ReplayedProbe, Stage] | None:
    """Finds the probe's inputs, by matching the tensors that led to `logits` with the record."""
    device, positions = model.runner.device, logits.tensor.shape[:-1].numel()
    forms = [
        list(dict.fromkeys([one, *some]))
        for one, some in zip(model.stage, stages.forms, strict=True)
    ]
    streams = [stream for some in forms for stream in some]
    values: dict[Stream, Tensor] = {
        stream: captured[0, part].flatten(1).half().double().cpu()
        for stream, captured in zip(
            streams, capture(model.runner, row.to(device), streams), strict=True
        )
    }
    library = torch.cat(list(values.values()), 1)
    fed: dict[Value, Tensor] = {}

    def is_record(value: Value) -> bool:
        tensor = value.tensor.detach()
        if tensor.is_floating_point() and tensor.numel() % (positions * COEFFICIENTS) == 0:
            columns = tensor.reshape(positions, -1)[part].double().cpu()
            # A few columns first, as most tensors fail there.
            if all(_columns_in(some, library) is not None for some in (columns[:, :8], columns)):
                fed[value] = columns
        return value in fed

    logits.history(ends=is_record)
    if not fed:
        return None

    def distance(stream: Stream) -> float:
        nearest = torch.cdist(values[stream].T, torch.cat(list(fed.values()), 1).T).amin(1)
        return round(float(nearest.mean() / values[stream].abs().max()), 4)

    stage = Stage(*(min(some, key=distance) for some in forms))
    record = torch.cat([values[stream] for stream in stage], 1)
    inputs = {
        value: found for value in fed if (found := _columns_in(fed[value], record)) is not None
    }
    if len(inputs) < len(fed):
        return None
    if (width := sum(map(len, inputs.values()))) < record.shape[1]:
        raise IntegrityError(f"the probe takes {width} inputs; the record has {record.shape[1]}")
    probe = ReplayedProbe(inputs, logits, record.shape[1], device)
    original = logits.tensor.detach().reshape(positions, -1)[part].float().log_softmax(-1).cpu()

    def gap(order: Tensor) -> float:
        replayed = probe(record[order].float().to(device)).log_softmax(-1).cpu()
        change = (replayed - original[order]).abs().where(original[order].isfinite(), 0)
        return float((original[order].exp() * change).sum(-1).mean())

    order = torch.arange(len(record))
    if not gap(order) <= PROBE_AGREEMENT:
        raise AuditError(NOT_THE_RECORD)
    if not (reach := _reach(probe, record.float().to(device))) <= REPEATABLE:
        raise Mismatch(f"{NOT_THE_RECORD}: one position's record moves the logits of others", reach)
    # Positions are moved and left out, which shows an input that is no record, such as the token.
    if not (moved := gap(order.flip(0) // 2)) <= PROBE_AGREEMENT:
        raise Mismatch(f"{NOT_THE_RECORD}: its logits depend on the position", moved)
    return probe, stage


def _reach(probe: ReplayedProbe, record: Tensor) -> float:
    """Changes one position of (positions, width), and returns the largest change at any other."""
    before, gaps = probe(record), []
    for place in {0, len(record) // 2, len(record) - 1}:
        changed = record.clone()
        changed[place] = record[place].roll(1) - record[place]
        moved = (probe(changed) - before).where(before.isfinite(), 0).abs().amax(1)
        gaps.append(moved.index_fill(0, torch.tensor(place, device=moved.device), 0))
    return float(torch.stack(gaps).max())


def _columns_in(fed: Tensor, record: Tensor) -> Tensor | None:
    """Returns the index in `record` of each column of `fed`, or None if one has no match."""
    if not 0 < fed.shape[1] <= record.shape[1] or not fed.isfinite().all():
        return None
    nearest = torch.cdist(fed.T, record.T).argmin(1)
    # Columns that are equal on the sample are taken in their own order.
    for columns in (torch.arange(fed.shape[1]), nearest):
        if (record[:, columns] - fed).abs().max() < SAME_VALUES * fed.abs().max():
            return columns
    return None


def probe_from_file(model: ForeignModel, stages: Stages, checkpoint: Checkpoint) -> BoundProbe:
    """Loads a probe that has no script. It must be two biased layers with a named activation."""
    runner, unseen = model.runner, f"there is no {READOUT_SCRIPT}"
    w1, b1, w2, b2 = _layers(checkpoint)
    width = model.emit(sample_ids(1, 8, model.vocab_size, runner.device)).captured().shape[-1]
    if w1.shape[1] != width:
        raise IntegrityError(
            f"{checkpoint.name}: takes {w1.shape[1]} inputs; the record has {width}"
        )
    if not stages.is_certain:
        forms = "; ".join(" or ".join(map(str, forms)) for forms in stages.forms)
        raise Ambiguous(f"{unseen}, and the probe could read: {forms}")
    if any(isinstance(value, Tensor) for _, value in leaves(checkpoint.metadata)):
        cause = "its file holds further tensors, perhaps to scale its input"
        raise Ambiguous(f"{unseen}, and {cause}")
    names, told_by = activation.from_metadata(checkpoint), "the probe's metadata"
    if not names:
        names, told_by = activation.from_source(runner.code), "the probe's source code"
    if len(names) != 1 or not names <= ACTIVATIONS.keys():
        listed = ", ".join(sorted(names)) or "none named"
        raise Ambiguous(f"{unseen}, and its activation is: {listed}")
    name = names.pop()
    config = ProbeConfig(record_width=width, hidden=len(b1), vocab_size=len(b2), activation=name)
    with torch.device("meta"):
        probe = Probe(config)
    state = {"hidden.weight": w1, "hidden.bias": b1, "output.weight": w2, "output.bias": b2}
    probe.load_state_dict(state, assign=True)
    evidence = f"the probe reads [Bs|Bq|Bk] and applies {name}, by {told_by}; {unseen}"
    return BoundProbe(probe.requires_grad_(False).to(runner.device), model.emit, evidence)


def _layers(checkpoint: Checkpoint) -> list[Tensor]:
    """Returns weight, bias, weight, bias, as `nn.Linear` holds them, told apart by shape."""
    weights = [tensor.float() for tensor in checkpoint.state.values() if tensor.ndim == 2]
    biases = [tensor.float() for tensor in checkpoint.state.values() if tensor.ndim == 1]
    if (len(weights), len(biases), len(checkpoint.state)) == (2, 2, 4):
        for turned, (w1, w2), (b1, b2) in product(
            (False, True), permutations(weights), permutations(biases)
        ):
            w1, w2 = (w1.T, w2.T) if turned else (w1, w2)
            if len(w1) == len(b1) and w2.shape == (len(b2), len(b1)):
                return [w1, b1, w2, b2]
    shapes = ", ".join(f"{key} {tuple(value.shape)}" for key, value in checkpoint.state.items())
    raise AuditError(f"not an MLP of two biased layers ({shapes[:200]})")
