"""`cl33 lens`, which shows token by token what moves a model's prediction."""

from pathlib import Path
from typing import Annotated, Any

import typer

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
from cl33.errors import AuditError

COLUMNS = (
    "token",
    "next",
    "Bs",
    "Bq",
    "Bk",
    "its own position",
    "the earlier token that matters most",
)


def lens(
    text: Annotated[str, typer.Option(help="The text to look at.")],
    ckpt: Annotated[Path | None, typer.Option(help="Default: the reference.")] = None,
    device: Device = "cpu",
    as_json: AsJson = False,
    trust_code: TrustCode = False,
    adapter: Adapter = None,
) -> None:
    """Show which operators move the prediction of each next token. It is our own reading of §9."""
    subject = open_subject(ckpt, device, settings(trust_code, adapter))
    from cl33.report.document import Paragraph, Table, to_terminal
    from cl33.runtime.vocabulary import tokenizer_for
    from cl33.studies.lens import MAX_POSITIONS, shares_of_each_position
    from cl33.text.tokenizer import spell_in_text
    from cl33.text.windows import typed_slice

    tokenizer = tokenizer_for(subject.passes, assume=True)
    subject = subject.on(typed_slice(text, min(subject.model.context, MAX_POSITIONS), tokenizer))
    words = [spell_in_text(token, tokenizer) for token in subject.slice.ids[0].tolist()]
    if len(words) < 3:
        raise AuditError(f"the text has {len(words)} tokens, and the lens takes at least 3")
    subject.require_causal()
    found = subject.passes.retrying(
        subject.slice, lambda _: shares_of_each_position(subject.model, subject.batch([0]))
    )

    tokens: list[dict[str, Any]] = []
    table: list[tuple[str, ...]] = []
    for place, shares in enumerate(found):
        streams, by_position = shares.sum(0).tolist(), shares.sum(1)[: place + 1]
        tokens.append(
            {"text": words[place], "next": words[place + 1], "positions": by_position.tolist()}
            | dict(zip(COLUMNS[2:5], streams, strict=True))
        )
        most = int(by_position[:-1].argmax()) if place else None
        earlier = (
            "" if most is None else f"{words[most]!r}, {place - most} back: {by_position[most]:.0%}"
        )
        percentages = (f"{share:.0%}" for share in (*streams, by_position[-1]))
        table.append((repr(words[place]), repr(words[place + 1]), *percentages, earlier))
    say_notes(subject)
    ending = (
        "Each is a share of what moves the next token's probability. The lens is our own reading."
    )
    show(
        {"model": subject.weights.name, "tokens": tokens},
        as_json,
        to_terminal([Table(COLUMNS, table), Paragraph(ending)]),
    )
