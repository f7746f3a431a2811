"""
so(3,3) in the 6x6 vector rep. 15 numbers -> generator -> rotor. No parameters in here.

The metric is eta = diag(-1,-1,-1,+1,+1,+1). For any antisymmetric A, W = A @ eta satisfies
W^T eta + eta W = 0, so exp(W) preserves eta. 6 planes rotate, the other 9 boost.
"""

from itertools import combinations

import torch

DIM = 6
PLANES = list(combinations(range(DIM), 2))
N_GEN = len(PLANES)  # 15
ETA = torch.tensor([-1.0, -1.0, -1.0, 1.0, 1.0, 1.0])
IS_BOOST = torch.tensor([i < 3 <= j for i, j in PLANES])


def make_basis():
    G = torch.zeros(N_GEN, DIM, DIM)
    for n, (i, j) in enumerate(PLANES):
        G[n, i, j], G[n, j, i] = 1.0, -1.0
    return G * ETA


BASIS = make_basis()


def generator(b):
    """(..., 15) -> (..., 6, 6)"""
    return (b @ BASIS.to(b).view(N_GEN, -1)).unflatten(-1, (DIM, DIM))


def expm(W, order=5, squarings=2):
    """Fixed-order scaling and squaring. Much cheaper backward than torch.matrix_exp."""
    X = W.reshape(-1, DIM, DIM) / 2**squarings
    eye = torch.eye(DIM, dtype=W.dtype, device=W.device)
    R = eye + X / order
    for k in range(order - 1, 0, -1):  # horner
        R = torch.baddbmm(eye, X, R, alpha=1.0 / k)
    for _ in range(squarings):
        R = torch.bmm(R, R)
    return R.view(W.shape)


def rotor(b):
    return expm(generator(b))


def inverse(R):
    """R^-1 = eta R^T eta, no solve needed"""
    eta = ETA.to(R)
    return eta[:, None] * R.mT * eta


def act(R, v):
    """(..., 6, 6), (..., 6) -> (..., 6)"""
    return (R * v.unsqueeze(-2)).sum(-1)


def unit(v):
    """Rescale to euclidean length 1. Boosts grow vectors exponentially, so this gets used a lot."""
    return v * torch.rsqrt(v.square().sum(-1, keepdim=True) + 1e-12)
