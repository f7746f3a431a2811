"""so(3,3) helpers: 15 coefficients -> 6x6 generator -> rotor."""

import torch

DIM = 6
PAIRS = [(i, j) for i in range(DIM) for j in range(i + 1, DIM)]
N_GEN = len(PAIRS)
ETA = torch.tensor([-1.0, -1.0, -1.0, 1.0, 1.0, 1.0])
IS_BOOST = torch.tensor([i < 3 <= j for i, j in PAIRS])


def make_generators():
    """G[a] with G^T eta + eta G = 0. Six rotations and nine boosts."""
    G = torch.zeros(N_GEN, DIM, DIM)
    for a, (i, j) in enumerate(PAIRS):
        G[a, i, j] = ETA[j]
        G[a, j, i] = -ETA[i]
    return G


def to_omega(coef, G):
    return (coef @ G.flatten(1)).unflatten(-1, (DIM, DIM))


def expm_taylor(omega, order=6, squarings=3):
    eye = torch.eye(DIM, dtype=omega.dtype, device=omega.device)
    x = omega / 2**squarings
    out = eye + x / order
    for n in range(order - 1, 0, -1):
        out = eye + x @ out / n
    for _ in range(squarings):
        out = out @ out
    return out


def cayley(omega):
    # Singular once a boost reaches 2. Do not use without the boost cap.
    eye = torch.eye(DIM, dtype=omega.dtype, device=omega.device)
    return torch.linalg.solve(eye - omega / 2, eye + omega / 2)


def rotor(coef, G, mode="expm"):
    omega = to_omega(coef, G)
    if mode == "taylor":
        return expm_taylor(omega)
    if mode == "cayley":
        return cayley(omega)
    return torch.linalg.matrix_exp(omega.contiguous())


def rotor_inverse(R):
    eta = ETA.to(R)
    return eta[:, None] * R.transpose(-1, -2) * eta


def act(R, v):
    return (R * v.unsqueeze(-2)).sum(-1)


def eta_dot(a, b):
    return (a * ETA.to(a) * b).sum(-1)


def unit(v, eps=1e-6):
    return v * torch.rsqrt(v.square().sum(-1, keepdim=True) + eps)


def group_error(R):
    eye = torch.eye(DIM, dtype=R.dtype, device=R.device)
    return (rotor_inverse(R) @ R - eye).abs().max()
