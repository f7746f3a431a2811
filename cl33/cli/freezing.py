"""`cl33 freeze` makes a folder of weights into a bundle, and `cl33 export` that into a release."""

import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from cl33.cli.common import Adapter, Device, TextColumn, TokenizerName, TrustCode, say, settings
from cl33.errors import AuditError


def freeze(
    folder: Path,
    claims: Annotated[list[Path] | None, typer.Argument(help="Folders of your own claims.")] = None,
    ckpt: Annotated[Path | None, typer.Option(help="The model, if there are several.")] = None,
    probe: Annotated[Path | None, typer.Option(help="The probe, if its name hides it.")] = None,
    heldout_text: Annotated[Path | None, typer.Option(help="Cut the slices from this.")] = None,
    context: Annotated[int | None, typer.Option(min=2, help="The slices' row length.")] = None,
    probe_text: Annotated[Path | None, typer.Option(help="Train a probe on this text.")] = None,
    probe_steps: Annotated[int, typer.Option(min=1, help="Steps to train that probe for.")] = 2000,
    device: Device = "cpu",
    trust_code: TrustCode = False,
    adapter: Adapter = None,
    tokenizer: TokenizerName = None,
    text_column: TextColumn = None,
    restate: Annotated[
        bool, typer.Option("--restate", help="Also rewrite each stated figure that is missed.")
    ] = False,
    studies: Annotated[
        bool, typer.Option("--studies", help="Give a new ledger our studies, even with no probe.")
    ] = False,
) -> None:
    """Write a folder's manifest, and its own figures as regression values. No threshold changes."""
    chosen = settings(trust_code, adapter)
    for path in filter(None, (folder, *(claims or ()), heldout_text, probe_text)):
        if not path.exists():
            raise AuditError(f"{path}: no such {'folder' if path is folder else 'file or folder'}")
    from cl33.publish.freeze import freeze as run

    with ExitStack() as undo:
        if heldout_text or probe_text or tokenizer:
            from cl33.train.existing import Additions, has_probe, open_model

            subject = open_model(folder, ckpt, device, chosen)
            add = Additions(folder, subject, text_column, undo)
            if tokenizer:
                add.tokenizer(tokenizer)
            if heldout_text:
                is_shared = bool(probe or probe_text) or has_probe(folder, ckpt)
                say(add.slices(heldout_text, context, is_shared))
            if probe_text:
                probe = add.probe(probe_text, probe_steps, say)
            subject.weights.unload()
        changes = run(folder, chosen, device, ckpt, probe, claims or (), restate, studies)
        undo.pop_all()
    for change in changes:
        say(change)
    words = ["--bundle", folder, *["--trust-code"] * trust_code]
    words += [*(("--adapter", adapter) if adapter else ()), *(claims or ())]
    say(f"next: cl33 audit {shlex.join(map(str, words))}")


def export(bundle: str, folder: Path) -> None:
    """Write a bundle as a release that anyone can load and check without cl33. Uploads nothing."""
    from cl33.publish.destination import staging
    from cl33.runtime.bundle import Bundle

    opened = Bundle.open(bundle)
    with staging(folder, opened.tree.folder) as staged:
        from cl33.publish.export import export as run

        told = run(opened, staged)
    for line in told:
        say(line)
    say(f"next: cl33 audit --bundle {shlex.quote(str(folder))} --trust-code")
