"""Tells the user, before the first long pass, which parts of a foreign release can be measured."""

import sys
from contextlib import suppress
from functools import partial

import pytest

from cl33.audit.cases import Case
from cl33.audit.collection import item_case
from cl33.audit.state import STATE
from cl33.catalogue import CLAIM_2
from cl33.cuts import INNER_CUTS
from cl33.errors import AuditError, visible
from cl33.runtime.bundle import Bundle

_DONE = pytest.StashKey[bool]()


def announce_what_binds(session: pytest.Session) -> None:
    """Runs once, in the first process. A bundle without code of its own has nothing to find out."""
    config = session.config
    worker = getattr(config, "workerinput", {"workerid": "gw0"})["workerid"]
    if config.stash.get(_DONE, False) or worker != "gw0" or config.stash[STATE].only is not None:
        return
    config.stash[_DONE] = True
    bundle = config.stash[STATE].bundle
    cases = [case for case in map(item_case, session.items) if case and case.on_device]
    if not cases or not any(name.endswith(".py") for name in bundle.tree.hashes):
        return
    # Whatever goes wrong here goes wrong again in the tests, which report it.
    with suppress(Exception):
        lines = _lines(bundle, [case for case in cases if case.device == cases[0].device])
        heading = (
            "\ncl33: checked on a small sample, before the long passes (cl33 doctor says why):"
        )
        print(heading, *map(visible, lines), sep="\n  ", file=sys.stderr)


def _lines(bundle: Bundle, cases: list[Case]) -> list[str]:
    from cl33.foreign.checkup import MODEL, Check, attempted, check_lines, check_up

    lines: list[str] = []
    # In reverse, so that the model which the first test needs is the one that stays loaded.
    for name in reversed(dict.fromkeys(case.entry.checkpoint or "" for case in cases)):
        own = [case for case in cases if case.entry.checkpoint == name]
        entry, device = bundle.ledger.checkpoints[name], own[0].device
        decodes = bool(entry.probe) and any(case.claim.part == CLAIM_2 for case in own)
        cuts = [cut for cut in INNER_CUTS if any(case.entry.of == cut for case in own)]
        bundle.unload_all_but(name, device)
        try:
            checks = check_up(bundle.subject(name, device=device).weights, decodes, cuts)
        except AuditError as error:
            checks = [Check(MODEL, error)]
        lines = check_lines(entry.file or name, checks, False) + lines
    for name in dict.fromkeys(filter(None, (case.entry.slice for case in cases))):
        if bundle.ledger.slices[name].wikitext:  # The script's own mode may need none of ours.
            continue
        if (check := attempted("anything on it", partial(bundle.slice, name))).problem:
            lines += check_lines(f"the slice {name}", [check], False)
    return lines
