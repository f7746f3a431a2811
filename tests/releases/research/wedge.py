"""Outer products for the grade tower."""

from itertools import combinations

from so33 import PAIRS

_I, _J = map(list, zip(*PAIRS, strict=True))
_TRIPLES = list(combinations(range(6), 3))


def wedge_vv(a, b):
    return a[..., _I] * b[..., _J] - a[..., _J] * b[..., _I]


def wedge_bv(B, v):
    def term(x, y, z):
        return (
            B[..., [PAIRS.index((t[x], t[y])) for t in _TRIPLES]] * v[..., [t[z] for t in _TRIPLES]]
        )

    return term(0, 1, 2) - term(0, 2, 1) + term(1, 2, 0)
