"""The figures that a ledger copies from a text file, such as the model card, stand in that file.

A ledger gets one such entry for each file that the `source` of a printed figure names.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from cl33.api import Figure, claim

if TYPE_CHECKING:
    from cl33.api import Bundle, Expected


@claim("integrity.model_card", "Files", "ledger's figures not found", kind="integrity")
def test_text_states_the_ledgers_figures(bundle: Bundle, expected: Expected) -> None:
    """Each figure that the ledger cites from a text file stands in that file."""
    name = expected.of
    if name not in bundle.tree.hashes:
        unread = f"the ledger cites {name}, which the manifest does not list, so it was not read"
        nothing = Figure(0, "count")
        nothing.cannot_fail = "no file was read"
        expected.check(nothing, caution=unread)
        return
    missing = bundle.ledger.figures_missing_from(name, bundle.tree.verified(name))
    told = f"{name} does not state {', '.join(missing)}" if missing else ""
    # With no range, as in the published ledger, a missing figure is only a caution.
    expected.check(len(missing), told, "" if expected.entry.bounds else told)
