"""The command that shows a model's text, with and without its operators."""

import math
import runpy
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cl33 import paths
from cl33.bundle.folders import beside
from cl33.bundle.tree import File
from cl33.cli.common import (
    Adapter,
    AsJson,
    Device,
    TrustCode,
    open_subject,
    say_notes,
    settings,
    show,
)
from cl33.cuts import NATIVE, cut_named
from cl33.errors import AuditError, first_line

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from cl33.models.causal_lm import Pass
    from cl33.runtime.subject import Subject

MAX_TOKENS = 100_000


def _register_cuts(path: Path) -> None:
    try:
        runpy.run_path(str(path))
    except Exception as error:  # The user's own code may fail in any way.
        raise AuditError(f"{path}: {first_line(error)}") from error


def _cut_pass(subject: "Subject", name: str, text: list[int], path: Path | None) -> "Pass":
    """Means and donor rows come from the slice at `path`, or else from the native `text`."""
    import numpy as np

    from cl33.bundle.slices import Slice, read_slice
    from cl33.measure.scoring import Scorer

    cut, context = cut_named(name), subject.model.context
    subject = subject.on(Slice("the native text", np.array([text[: context + 1]], np.int32)))
    if cut.module or cut.function:
        subject.score(name)  # It refuses a cut that has no effect.
    if path and cut.edit in ("mean", "other"):
        subject = subject.on(read_slice(File.loose(path).verified(), path.name))
    elif cut.edit == "other":
        raise AuditError(f"--cut {name}: takes Bs from another text; name one with --slice")
    scorer = Scorer(subject.model, subject.cpu_ids, subject.device, subject.weights.modules)
    return partial(scorer.logits, name)


def _chat_turn(
    subject: "Subject", text: str, persona: str | None
) -> tuple[list[int], "Pass | None"]:
    """Returns the prompt's ids, and a pass that pins the persona if there is one."""
    from cl33.bundle.files import validate
    from cl33.measure.logits import Logits
    from cl33.measure.pinning import read_pinned
    from cl33.models.designs import OperatorLM
    from cl33.runtime.vocabulary import chat_for
    from cl33.text.chat import Conversation

    chat, model = chat_for(subject.passes), subject.model
    turn = {"messages": [{"role": "user", "content": text}], "persona": persona}
    ids = chat.prompt(validate(Conversation, turn, "--chat"))
    if not persona:
        return ids, None
    if not isinstance(model, OperatorLM):
        raise AuditError(f"{subject.weights.name}: has no readout that could see a pinned persona")
    if len(pinned := chat.persona(persona)) > model.context:
        raise AuditError(f"the persona has {len(pinned):,} tokens; give at most {model.context:,}")
    return ids, lambda text: Logits(model.head(read_pinned(model, [pinned], text)[:, -1]))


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
    chat: Annotated[bool, typer.Option("--chat", help="Answer the text as a user's turn.")] = False,
    persona: Annotated[
        str | None, typer.Option(help="With --chat, pin this text's record before the turn.")
    ] = None,
    cut: Annotated[
        str | None, typer.Option(help="Also write with this cut, such as ops_off.")
    ] = None,
    cut_file: Annotated[Path | None, typer.Option(help="A file that registers your cut.")] = None,
    slice_file: Annotated[
        Path | None,
        typer.Option("--slice", help="Rows for a cut's mean or donor. Default: those beside it."),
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
    if persona is not None and (cut or not chat):
        raise AuditError("--persona goes with --chat, and not with --cut")
    if cut_file:
        _register_cuts(cut_file)
    if cut is not None:
        cut_named(cut)
    names = dict.fromkeys([NATIVE, cut or NATIVE])
    if not 0 <= temperature < math.inf:
        raise AuditError(f"the temperature is {temperature}; give a finite number from 0 up")
    subject = open_subject(ckpt, device, settings(trust_code, adapter))
    from cl33.models.causal_lm import continued
    from cl33.runtime.vocabulary import end_tokens, pretrained_for, tokenizer_for
    from cl33.text.tokenizer import encode, start_token

    if not slice_file and isinstance(subject.weights.source, File):
        found = beside(Path(ckpt or paths.REFERENCE / "lm.pt"), "*.npy")
        slice_file = found[0] if len(found) == 1 else None
    model, tokenizer = subject.model, tokenizer_for(subject.passes, assume=True)
    ends = end_tokens(pretrained_for(subject.passes, assume=True), model)

    prompt = prompt.encode(errors="replace").decode()  # A shell can pass bytes that are not text.
    start = start_token(tokenizer)
    ids = ([] if start is None else [start]) + encode([prompt], tokenizer)[0]
    ids, pinned = _chat_turn(subject, prompt, persona) if chat else (ids or ends[:1], None)
    if not 0 < len(ids) <= model.context:
        raise AuditError(f"the prompt has {len(ids):,} tokens; give 1 to {model.context:,}")
    if max(ids) >= model.vocab_size:
        raise AuditError(f"{subject.weights.name}: has no token {max(ids)}, which the prompt needs")

    written: dict[str, list[int]] = {}
    texts = {}
    for name in names:
        run = _cut_pass(subject, name, ids + written[NATIVE], slice_file) if written else pinned
        # Each text gets the same random numbers, so that only the cut makes them differ.
        sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "seed": seed}
        written[name] = continued(model, subject.device, ids, ends, tokens, run, **sampling)
        # Some tokenizers drop the space before a text's first word, so the prompt is decoded too.
        texts[name] = _text_of(ids + written[name], tokenizer)[len(_text_of(ids, tokenizer)) :]
    say_notes(subject)
    width = max(map(len, texts)) + 2
    shown = {name: text.strip() if chat else prompt + text for name, text in texts.items()}
    lines = [(name.ljust(width) if cut else "") + text for name, text in shown.items()]
    results = {"model": subject.weights.name, "prompt": prompt, "text": texts, "ids": written}
    results |= {"persona": persona or ""} if chat else {}
    show({**results, "seed": seed, "temperature": temperature, "top_k": top_k}, as_json, lines)
