"""so(3,3) primitives: the bivector algebra of Cl(3,3) in its 6x6 vector representation.

15 generators = 6 rotations (same-sign planes) + 9 boosts (mixed-sign planes).
The boosts make the group non-compact, so anything that composes rotors has to
watch its norm. Keep all of this in fp32.
"""

from itertools import combinations

import torch

DIM = 6
N_GEN = 15
ETA = torch.tensor([-1.0, -1.0, -1.0, 1.0, 1.0, 1.0])
PAIRS = list(combinations(range(DIM), 2))
IS_BOOST = torch.tensor([bool(ETA[i] != ETA[j]) for i, j in PAIRS])


def build_generators():
    """(15, 6, 6). G = (e_i e_j^T - e_j e_i^T) eta, hence G^T eta + eta G = 0."""
    G = torch.zeros(N_GEN, DIM, DIM)
    for a, (i, j) in enumerate(PAIRS):
        G[a, i, j] = ETA[j]
        G[a, j, i] = -ETA[i]
    return G


GENERATORS = build_generators()


def coefs_to_omega(coefs):
    """(..., 15) -> (..., 6, 6) Lie algebra element."""
    G = GENERATORS.to(coefs).flatten(1)
    return (coefs @ G).unflatten(-1, (DIM, DIM))


def rotor(coefs):
    """R = exp(Omega), an element of SO(3,3)."""
    return torch.matrix_exp(coefs_to_omega(coefs.float()))


def rotor_inverse(R):
    """eta R^T eta. Exact, no solve."""
    eta = ETA.to(R)
    return eta[:, None] * R.transpose(-1, -2) * eta


def apply_rotor(R, v):
    """(..., 6, 6) x (..., 6) -> (..., 6)."""
    return (R * v.unsqueeze(-2)).sum(-1)


def eta_dot(u, v):
    return (u * ETA.to(u) * v).sum(-1)


def clip_norm(coefs, max_norm):
    """Smooth bound on the coefficient norm; keeps the direction."""
    n2 = coefs.pow(2).sum(-1, keepdim=True)
    return coefs * torch.rsqrt(1.0 + n2 / max_norm**2)


def unit(v, eps=1e-8):
    """Euclidean renorm. The eta-norm is useless here: it vanishes on the null cone."""
    return v * torch.rsqrt(v.pow(2).sum(-1, keepdim=True) + eps)


def isometry_error(R):
    """max |R^T eta R - eta|; about 1e-6 for a healthy rotor."""
    eta = torch.diag(ETA).to(R)
    return (R.transpose(-1, -2) @ eta @ R - eta).abs().max().item()
