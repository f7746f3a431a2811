"""Exterior products in six dimensions. Blades are in lexicographic order."""

from itertools import combinations

import torch

BLADES = {g: list(combinations(range(6), g)) for g in range(7)}
GRADE_DIM = {g: len(b) for g, b in BLADES.items()}
_TABLES = {}


def _table(p, q):
    if (p, q) not in _TABLES:
        where = {b: n for n, b in enumerate(BLADES[p + q])}
        rows = []
        for a in BLADES[p]:
            for b in BLADES[q]:
                row = [0.0] * len(where)
                if not set(a) & set(b):
                    swaps = sum(x > y for x in a for y in b)
                    row[where[tuple(sorted(a + b))]] = (-1.0) ** swaps
                rows.append(row)
        _TABLES[p, q] = rows
    return _TABLES[p, q]


def wedge(a, b, p=1, q=1):
    """Grade p times grade q, over the last axis."""
    outer = (a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2)
    return outer @ outer.new_tensor(_table(p, q))


def as_matrix(biv):
    """15 components -> antisymmetric 6x6."""
    return (biv @ biv.new_tensor(_table(1, 1)).T).unflatten(-1, (6, 6))


def contract(v, biv):
    """v into (a ^ b) = (v.a) b - (v.b) a. Euclidean: lower the index first for eta."""
    return (v.unsqueeze(-1) * as_matrix(biv)).sum(-2)


def simplicity(biv):
    """Zero when the bivector is a single plane."""
    return torch.linalg.vector_norm(wedge(biv, biv, 2, 2), dim=-1)
