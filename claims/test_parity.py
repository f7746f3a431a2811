"""Table 1b, bits per byte against a peer. The card names no text, so the protocol is ours."""

from pytest import mark

from cl33.api import Expected, Subject
from cl33.bundle.peer import matching_caution


# `peer` comes first, so that nothing is loaded unless the claim was asked for.
@mark.claim("parity.bits_per_byte", optional=True)
def test_bits_per_byte_beside_a_peer(peer: Subject, subject: Subject, expected: Expected) -> None:
    from cl33.harness import bits_per_byte

    theirs = bits_per_byte(peer, subject)
    ours = bits_per_byte(subject, subject)
    figures = {"model": ours, "peer": theirs, "excess": ours - theirs}
    expected.check(expected.choose(figures), caution=matching_caution(peer.weights.name))
