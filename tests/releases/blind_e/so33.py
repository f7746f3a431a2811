"""so(3,3) in its vector representation.

Indices: i, j, k, l run over R^{3,3} (0..2 timelike, 3..5 spacelike); a, c over the 15 planes
i < j. Vectors carry their index up, and eta is only ever written out explicitly.
"""

from itertools import combinations

import torch

PLANES = list(combinations(range(6), 2))
ETA = torch.tensor([-1.0, -1.0, -1.0, 1.0, 1.0, 1.0])

# E_a^{ij}: the unit bivector of plane a.
E = torch.zeros(15, 6, 6)
for _a, (_i, _j) in enumerate(PLANES):
    E[_a, _i, _j], E[_a, _j, _i] = 1.0, -1.0

# (J_a)^i_j = E_a^{ik} eta_{kj}, so that J^T eta + eta J = 0.
J = torch.einsum("aij,j->aij", E, ETA)

# The metric induced on planes: +1 on the six rotations, -1 on the nine boosts.
KAPPA = torch.stack([ETA[i] * ETA[j] for i, j in PLANES])


def hat(B):
    """Omega = B^a J_a."""
    return torch.einsum("...a,aij->...ij", B, J.to(B))


def vee(Omega):
    """The inverse of hat."""
    return 0.5 * torch.einsum("...ij,aij->...a", Omega, J.to(Omega))


def exp(Omega, halvings=2):
    """The exponential map: the (2,2) Pade form, which stays on the group, then squaring."""
    X = Omega / 2**halvings
    even = torch.eye(6).to(X) + X @ X / 12
    R = torch.linalg.solve(even - X / 2, even + X / 2)
    for _ in range(halvings):
        R = R @ R
    return R


def inverse(R):
    """R^{-1} = eta R^T eta."""
    return torch.einsum("i,...ji,j->...ij", ETA.to(R), R, ETA.to(R))


def act(R, v):
    """R^i_j v^j."""
    return (R * v[..., None, :]).sum(-1)


def dot(u, v):
    """eta_{ij} u^i v^j."""
    return (u * ETA.to(u) * v).sum(-1)


def ray(v, eps=1e-6):
    """v at unit Euclidean length. The eta-norm will not do: it vanishes on the cone."""
    return v * torch.rsqrt(v.square().sum(-1, keepdim=True) + eps)


def bracket(A, B):
    """[A, B]^c = f_{ab}^c A^a B^b."""
    X, Y = hat(A), hat(B)
    return vee(X @ Y - Y @ X)


def casimir(B):
    """The quadratic invariant, -tr(Omega^2) / 2."""
    return torch.einsum("...a,a->...", B * B, KAPPA.to(B))


def defect(R):
    """max |R^T eta R - eta|, which is zero on the group."""
    eta = ETA.to(R)
    return (torch.einsum("...ki,k,...kj->...ij", R, eta, R) - eta.diag()).abs().amax()
