"""Table 1b: the model compresses text about as well as a plain transformer.

The model card's coverage table puts its bits per byte on a par with a Pythia-160m that saw as many
tokens. It gives no figure and names no text, so the protocol is ours.
"""

from cl33.api import claim, measured, parity, peers


# `peer` comes first, so that nothing is loaded unless the claim was asked for.
@claim("parity.bits_per_byte", "Table 1b", "bits per byte", kind="experiment", optional=True)
def test_bits_per_byte_beside_a_peer(peer, subject, expected):
    """The model needs about as many bits per byte as a plain transformer on the same text."""
    theirs = parity.bits_per_byte(peer, subject)
    ours = parity.bits_per_byte(subject, subject)
    figures = {"model": ours, "peer": theirs, "excess": ours - theirs}
    caution = peers.matching_caution(peer.weights.name)
    assert measured(expected.choose(figures), caution) == expected
