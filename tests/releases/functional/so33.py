"""The algebra so(3,3) and its group, as pure functions."""

from itertools import combinations

import torch
from torch import einsum


def metric(like):
    return like.new_tensor([1, 1, 1, -1, -1, -1])


def planes(like):
    """Antisymmetric basis E[a, i, j] of the 15 coordinate planes."""
    e = torch.eye(6, dtype=like.dtype, device=like.device)
    i, j = map(list, zip(*combinations(range(6), 2), strict=False))
    outer = einsum("ai,aj->aij", e[i], e[j])
    return outer - outer.mT


def hat(b):
    return einsum("...a,aij,j->...ij", b, planes(b), metric(b))


def exp(b):
    return torch.linalg.matrix_exp(hat(b).contiguous())


def compose(g, h):
    return einsum("...ij,...jk->...ik", g, h)


def act(g, v):
    return einsum("...ij,...j->...i", g, v)


def prefix(op, xs, reach=1):
    """Inclusive doubling scan along axis 1; op(later, earlier)."""
    if reach >= xs.shape[1]:
        return xs
    merged = torch.cat([xs[:, :reach], op(xs[:, reach:], xs[:, :-reach])], 1)
    return prefix(op, merged, 2 * reach)
