"""Exterior products on R^(3,3). Components are in lexicographic order, same as so33.PLANES."""

from itertools import combinations

import torch
from so33 import BASIS, DIM, ETA, N_GEN, PLANES

TRIPLES = list(combinations(range(DIM), 3))
N_TRI = len(TRIPLES)  # 20


def _tables():
    # dense sign tables: one matmul beats a pile of gathers at this size
    two = (BASIS * ETA).view(N_GEN, -1).T.contiguous()
    three = torch.zeros(N_GEN, DIM, N_TRI)
    for n, (i, j, k) in enumerate(TRIPLES):
        three[PLANES.index((i, j)), k, n] = 1.0
        three[PLANES.index((i, k)), j, n] = -1.0
        three[PLANES.index((j, k)), i, n] = 1.0
    return two, three.view(-1, N_TRI)


_TWO, _THREE = _tables()


def _outer(a, b):
    return (a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2)


def wedge2(u, v):
    """vector ^ vector -> bivector, (..., 15)"""
    return _outer(u, v) @ _TWO.to(u)


def wedge3(b, v):
    """bivector ^ vector -> trivector, (..., 20)"""
    return _outer(b, v) @ _THREE.to(b)


def contract(q, b):
    """Left contraction under eta: q . (u ^ v) = <q,u> v - <q,v> u"""
    A = (b @ _TWO.to(b).T).unflatten(-1, (DIM, DIM))
    return ((q * ETA.to(q)).unsqueeze(-1) * A).sum(-2)
