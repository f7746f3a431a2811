"""The command that shows a model's text, with and without its operators."""

from itertools import groupby, islice, takewhile
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from cl33 import paths
from cl33.cli.common import (
    Adapter,
    AsJson,
    Device,
    TrustCode,
    file_or_hub_name,
    say,
    settings,
    show,
)
from cl33.errors import AuditError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from cl33.record import Edit

MAX_TOKENS = 100_000


def _edit_of(cut: str) -> "Edit":
    """Only a cut that changes each position on its own can be made while a text is written."""
    from cl33.measure.edits import Edits

    def refuse(_: object = None) -> NoReturn:
        raise AuditError(f"--cut: give one that zeroes or scales, such as ops_off, not {cut}")

    # The other cuts ask for the records of a slice, or are made inside the readout.
    return Edits(emit=refuse, rows=2).of(cut, [0]) or refuse()


def _text_of(tokens: list[int], tokenizer: "Tokenizer") -> str:
    """A token that the tokenizer cannot spell shows as <id>."""
    runs = groupby(tokens, lambda token: tokenizer.id_to_token(token) is not None)
    return "".join(
        tokenizer.decode(list(run), skip_special_tokens=False)
        if known
        else "".join(f"<{token}>" for token in run)
        for known, run in runs
    )


def generate(
    prompt: Annotated[str, typer.Argument(help='The text to continue. "" starts a new document.')],
    ckpt: Annotated[
        str | None,
        typer.Option(help="A checkpoint, or a model on the Hub. Default: the reference."),
    ] = None,
    cut: Annotated[
        str | None, typer.Option(help="Also write with this cut, such as ops_off.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=1, max=MAX_TOKENS, help="The most new tokens.")] = 40,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int, typer.Option(min=0, help="Draw from the K likeliest; 0 for all.")] = 40,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    device: Device = "cpu",
    as_json: AsJson = False,
    trust_code: TrustCode = False,
    adapter: Adapter = None,
) -> None:
    """Continue a text. With --cut ops_off, also show what the model writes with Bs set to zero."""
    from cl33.bundle.tokenizer import encode, separator, start_token
    from cl33.measure import generation
    from cl33.runtime.subject import Subject
    from cl33.runtime.vocabulary import tokenizer_for

    edits = {"native": None} | ({} if cut is None else {cut: _edit_of(cut)})
    # Each text gets the same random numbers, so that only the cut makes them differ.
    samplers = {name: generation.Sampler(temperature, top_k, seed) for name in edits}
    source = file_or_hub_name(str(paths.REFERENCE / "lm.pt") if ckpt is None else ckpt)
    subject = Subject.open(source, None, device, settings(trust_code, adapter))
    model, tokenizer = subject.model, tokenizer_for(subject.passes, assume=True)
    end = getattr(model, "end_of_text", None) if isinstance(source, str) else None
    end = separator(tokenizer) if end is None else end

    prompt = prompt.encode(errors="replace").decode()  # A shell can pass bytes that are not text.
    start = start_token(tokenizer)
    ids = ([] if start is None else [start]) + encode([prompt], tokenizer)[0]
    ids = ids or ([] if end is None else [end])
    if not 0 < len(ids) <= model.context:
        raise AuditError(f"the prompt has {len(ids):,} tokens; give 1 to {model.context:,}")
    if max(ids) >= model.vocab_size:
        raise AuditError(f"{subject.weights.name}: has no token {max(ids)}, which the prompt needs")

    written, texts = {}, {}
    for name, edit in edits.items():
        stream = generation.generate(model, ids, subject.device, samplers[name], edit)
        written[name] = list(takewhile(lambda token: token != end, islice(stream, tokens)))
        # Some tokenizers drop the space before a text's first word, so the prompt is decoded too.
        texts[name] = _text_of(ids + written[name], tokenizer)[len(_text_of(ids, tokenizer)) :]
    for note in subject.passes.notes:
        say(note, error=True)
    width = max(map(len, texts)) + 2
    lines = [(name.ljust(width) if cut else "") + prompt + text for name, text in texts.items()]
    results = {"model": subject.weights.name, "prompt": prompt, "text": texts, "ids": written}
    show({**results, "seed": seed, "temperature": temperature, "top_k": top_k}, as_json, lines)
