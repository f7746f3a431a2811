"""The commands that print metrics, without comparing them with a ledger."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cl33.bundle.ledger import published_ledger
from cl33.bundle.slices import Slice, read_slice
from cl33.bundle.tree import File
from cl33.cli.common import (
    Adapter,
    AsJson,
    BatchRows,
    Device,
    Resume,
    TextColumn,
    TrustCode,
    open_subject,
    say_notes,
    settings,
    show,
)
from cl33.cuts import INNER_CUTS, SWAP
from cl33.errors import AuditError, Unbound, Unsupported

if TYPE_CHECKING:
    from cl33.runtime.subject import Subject

WINDOW = 1024
SliceFile = Annotated[Path | None, typer.Option("--slice", help="An .npy of N x (T + 1) ids.")]
TextFile = Annotated[Path | None, typer.Option(help="Text, or a table of documents.")]
WikiText = Annotated[Path | None, typer.Option(help="wiki.test.raw, in place of the download.")]


def _loose_slice(path: Path) -> Slice:
    return read_slice(File.loose(path).verified(), path.name)


def _check_texts(*files: Path | None) -> None:
    if len(given := list(filter(None, files))) > 1:
        raise AuditError("give only one of --slice, --text-file and --wikitext")
    if given and not given[0].exists():
        raise AuditError(f"{given[0]}: no such file")


def _rows_to_score(
    subject: "Subject",
    slice_file: Path | None,
    text_file: Path | None,
    wikitext: Path | None,
    text_column: str | None,
) -> Slice:
    """Reads the slice or cuts the text. With neither, it takes WikiText."""
    from cl33.runtime.vocabulary import tokenizer_for
    from cl33.text.windows import text_slice, wikitext_slice

    if slice_file:
        rows = _loose_slice(slice_file)
        _note_missing_start(subject, rows)
        return rows
    window = min(WINDOW, subject.model.context)
    tokenizer = tokenizer_for(subject.passes, assume=True)
    if text_file:
        return text_slice(text_file, window, tokenizer, text_column)
    slices = published_ledger().slices.values()
    dataset = next(entry.wikitext for entry in slices if entry.wikitext)
    return wikitext_slice(dataset, wikitext, window, tokenizer)


def _note_missing_start(subject: "Subject", rows: Slice) -> None:
    from cl33.runtime.vocabulary import own_tokenizer
    from cl33.text.tokenizer import start_token

    with suppress(AuditError):  # Stored ids can be scored without any tokenizer.
        tokenizer = own_tokenizer(subject.weights)
        start = start_token(tokenizer) if tokenizer else None
        if start is not None and (count := (rows.ids[:, 0] != start).sum()):
            cause = f"{count:,} of {len(rows.ids):,} rows lack the start token (id {start})"
            subject.passes.notes[f"{rows.name}: {cause}; they are scored as stored"] = None


def _provenance(subject: "Subject") -> dict[str, Any]:
    """Says what was scored. It also prints the run's notes, on standard error."""
    rows = subject.slice
    say_notes(subject)
    return {
        "model": subject.weights.name,
        "slice": rows.name,
        "protocol": rows.protocol,
        "ids_sha256": rows.sha256,
        "device": str(subject.device),
    }


def _title(subject: "Subject", count: int, what: str) -> str:
    rows = subject.slice
    return f"{subject.weights.name} on {rows.name}: {count:,} {what} ({rows.protocol})"


def bottleneck(
    ckpt: Annotated[Path | None, typer.Option(help="Default: the reference.")] = None,
    slice_file: SliceFile = None,
    text_file: TextFile = None,
    text_column: TextColumn = None,
    wikitext: WikiText = None,
    grid: Annotated[bool, typer.Option("--grid", help="Also the three inner cuts.")] = False,
    device: Device = "cpu",
    as_json: AsJson = False,
    trust_code: TrustCode = False,
    adapter: Adapter = None,
    batch_rows: BatchRows = None,
    resume: Resume = None,
) -> None:
    """Claim 1: perplexity with the operators and with Bs zeroed. By default on WikiText."""
    _check_texts(slice_file, text_file, wikitext)
    subject = open_subject(ckpt, device, settings(trust_code, adapter, batch_rows, resume))
    subject.require_causal()
    subject = subject.on(_rows_to_score(subject, slice_file, text_file, wikitext, text_column))
    subject.plan("ops_off", SWAP, *(INNER_CUTS if grid else ()))
    native, off = subject.score(), subject.score("ops_off").perplexity
    ratio, bypass, swap = off / native.perplexity, None, "unmeasured, as the record is not proved"
    with suppress(Unbound):  # The notes give the cause.
        bypass = subject.bypass()
        swap = f"{bypass:.2g} (largest logit change, on {bypass.covered})"
    lines = [
        _title(subject, native.tokens, "tokens"),
        f"native perplexity   {native.perplexity:,.3f}",
        f"ops-off perplexity  {off:,.3f}",
        f"ratio               {ratio:,.3f}×",
        f"swap test           {swap}",
        *([f"caution: {ratio.caution}"] if ratio.caution else []),
    ]
    ratios: dict[str, float | None] = dict.fromkeys(INNER_CUTS if grid else ())
    for cut in ratios:
        try:
            ratios[cut] = subject.ratio(cut)
            lines.append(f"{cut:<20}{ratios[cut]:,.3f}×")
        except (Unsupported, Unbound) as error:
            lines.append(f"{cut:<20}unmeasured: {error}")
    results: dict[str, Any] = {"tokens": native.tokens, "native_ppl": native.perplexity}
    results |= {"ops_off_ppl": off, "ratio": ratio, "bypass": bypass}
    show(results | ({"grid": ratios} if grid else {}) | _provenance(subject), as_json, lines)


def perplexity(
    model: Annotated[str, typer.Option(help="A name on the Hub, its folder, or a checkpoint.")],
    slice_file: SliceFile = None,
    text_file: TextFile = None,
    text_column: TextColumn = None,
    wikitext: WikiText = None,
    device: Device = "cpu",
    as_json: AsJson = False,
    trust_code: TrustCode = False,
    adapter: Adapter = None,
    batch_rows: BatchRows = None,
    resume: Resume = None,
) -> None:
    """Score any causal LM through the code that scores the claims. By default on WikiText."""
    _check_texts(slice_file, text_file, wikitext)
    subject = open_subject(model, device, settings(trust_code, adapter, batch_rows, resume))
    subject.require_causal()
    subject = subject.on(_rows_to_score(subject, slice_file, text_file, wikitext, text_column))
    score = subject.score()
    try:
        bits_per_byte = subject.bits_per_byte()
        per_byte = f"{bits_per_byte:.4f}"
    except Unsupported as error:
        bits_per_byte, per_byte = None, f"unknown: {error}"
    lines = [
        _title(subject, score.tokens, "tokens"),
        f"perplexity     {score.perplexity:,.3f}",
        f"bits per byte  {per_byte}",
    ]
    results = {"tokens": score.tokens, "ppl": score.perplexity, "bits_per_byte": bits_per_byte}
    show(results | _provenance(subject), as_json, lines)


def readout(
    ckpt: Annotated[Path | None, typer.Option(help="Default: the reference.")] = None,
    probe: Annotated[Path | None, typer.Option(help="Default: the one beside --ckpt.")] = None,
    text: Annotated[str | None, typer.Option(help="Show this text beside its decoding.")] = None,
    heldout: Annotated[Path | None, typer.Option(help="An .npz of ids, src_id, sources.")] = None,
    device: Device = "cpu",
    as_json: AsJson = False,
    trust_code: TrustCode = False,
    adapter: Adapter = None,
    batch_rows: BatchRows = None,
    resume: Resume = None,
) -> None:
    """Claim 2: read the tokens back from the operator record."""
    if (text is None) == (heldout is None):
        raise AuditError("readout: give one of --text and --heldout")
    _check_texts(heldout)
    chosen = settings(trust_code, adapter, batch_rows, resume)
    subject = open_subject(ckpt, device, chosen, probe, needs_probe=True)
    from cl33.cli.passage import side_by_side
    from cl33.runtime.vocabulary import tokenizer_for
    from cl33.text.windows import typed_slice

    if heldout:
        tokenizer, rows = None, _loose_slice(heldout)
    else:
        tokenizer = tokenizer_for(subject.passes)
        rows = typed_slice(text or "", subject.model.context, tokenizer)
    subject = subject.on(rows)
    decoding = subject.decode()
    per_source = {name: decoding.of_source(name).top1 for name in rows.source_names}
    results: dict[str, Any] = {"positions": decoding.positions, "top1": decoding.top1}
    results |= {"top5": decoding.top5, "ce_bits": decoding.ce_bits, "per_source": per_source}
    lines = [f"{name:<20}top-1 {rate:.3f}" for name, rate in per_source.items()]
    if tokenizer:
        lines, results["tokens"] = side_by_side(
            rows.ids[0].tolist(), decoding.predictions[0].tolist(), tokenizer
        )
    lines += [
        _title(subject, decoding.positions, "positions"),
        f"top-1 {decoding.top1:.4f}, top-5 {decoding.top5:.4f}, {decoding.ce_bits:.3f} bits",
    ]
    show(results | _provenance(subject), as_json, lines)
