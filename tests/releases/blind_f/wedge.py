"""Exterior products on R^6 and the grade tower built from them.

A grade-k element is stored as its C(6, k) blade coefficients in lexicographic
order. The wedge is metric-free, so eta does not appear in this file.
"""

from itertools import combinations

import torch
import torch.nn as nn

BLADES = {k: list(combinations(range(6), k)) for k in range(7)}
GRADE_DIM = {k: len(b) for k, b in BLADES.items()}  # 1 6 15 20 15 6 1


def _perm_sign(seq):
    inversions = sum(a > b for a, b in combinations(seq, 2))
    return -1.0 if inversions % 2 else 1.0


def wedge_table(p, q):
    """Structure constants W[a, b, c]: blade_a ^ blade_b = sum_c W[a, b, c] blade_c."""
    index = {blade: c for c, blade in enumerate(BLADES[p + q])}
    W = torch.zeros(GRADE_DIM[p], GRADE_DIM[q], GRADE_DIM[p + q])
    for a, A in enumerate(BLADES[p]):
        for b, B in enumerate(BLADES[q]):
            if not set(A) & set(B):
                W[a, b, index[tuple(sorted(A + B))]] = _perm_sign(A + B)
    return W


def wedge(x, y, table):
    outer = x.unsqueeze(-1) * y.unsqueeze(-2)
    return outer.flatten(-2) @ table.flatten(0, 1)


def lag(x, n=1):
    """Shift right along time (dim 1), zero-filled. Causal by construction."""
    return torch.cat([torch.zeros_like(x[:, :n]), x[:, :-n]], dim=1)


class GradeTower(nn.Module):
    """Grades 2..6 from the state and the last three operators. No parameters.

    g2 = B_t            g3 = B_t ^ s_t        g4 = B_t ^ B_{t-1}
    g5 = g4 ^ s_t       g6 = g4 ^ B_{t-2}

    Each term has B_t as a factor: with B = 0 the whole tower is 0.
    """

    out_dim = sum(GRADE_DIM[k] for k in range(2, 7))  # 57

    def __init__(self):
        super().__init__()
        for p, q in [(2, 1), (2, 2), (4, 1), (4, 2)]:
            self.register_buffer(f"W{p}{q}", wedge_table(p, q), persistent=False)

    def forward(self, B, s):
        """B (batch, T, nb, 15), s (batch, T, nb, 6) -> (batch, T, nb, 57)."""
        g3 = wedge(B, s, self.W21)
        g4 = wedge(B, lag(B, 1), self.W22)
        g5 = wedge(g4, s, self.W41)
        g6 = wedge(g4, lag(B, 2), self.W42)
        return torch.cat([B, g3, g4, g5, g6], dim=-1)
