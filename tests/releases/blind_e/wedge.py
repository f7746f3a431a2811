"""The exterior algebra of R^{3,3}. A p-form is stored by its C(6, p) ordered components."""

from functools import cache
from itertools import combinations

import torch
from so33 import ETA, E

BLADES = [list(combinations(range(6), p)) for p in range(7)]
DIM = [len(blades) for blades in BLADES]


@cache
def epsilon(p, q):
    """The signs in e_A ^ e_B = epsilon_{AB}^C e_C."""
    eps = torch.zeros(DIM[p], DIM[q], DIM[p + q])
    for A, left in enumerate(BLADES[p]):
        for B, right in enumerate(BLADES[q]):
            if not set(left) & set(right):
                swaps = sum(i > j for i in left for j in right)
                eps[A, B, BLADES[p + q].index(tuple(sorted(left + right)))] = (-1) ** swaps
    return eps


def wedge(alpha, p, beta, q):
    """alpha ^ beta, for a p-form and a q-form."""
    outer = alpha[..., :, None] * beta[..., None, :]
    return torch.einsum("...AB,ABC->...C", outer, epsilon(p, q).to(alpha))


def interior(v, F):
    """(i_v F)^j = v^k eta_{ki} F^{ij}, for a 2-form F."""
    Fij = torch.einsum("...a,aij->...ij", F, E.to(F))
    return ((v * ETA.to(v))[..., None] * Fij).sum(-2)


def hodge(alpha, p):
    """The dual (6 - p)-form."""
    g = torch.stack([ETA[list(blade)].prod() for blade in BLADES[p]])
    return torch.einsum("...A,A,AB->...B", alpha, g.to(alpha), epsilon(p, 6 - p)[..., 0].to(alpha))
