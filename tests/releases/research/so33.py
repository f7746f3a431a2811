"""so(3,3): generators, rotors and the eta inner product."""

from itertools import combinations

import torch

ETA = torch.tensor([-1.0, -1.0, -1.0, 1.0, 1.0, 1.0])
PAIRS = list(combinations(range(6), 2))
_E = torch.eye(6)
BASIS = torch.stack([(_E[i].outer(_E[j]) - _E[j].outer(_E[i])) * ETA for i, j in PAIRS])


def generator(B):
    return torch.einsum("...p,pij->...ij", B, BASIS.to(B))


def rotor(B):
    return torch.matrix_exp(generator(B).contiguous())


def act(M, v):
    return (M @ v.unsqueeze(-1)).squeeze(-1)
