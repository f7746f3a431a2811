"""so(3,3): generators, exponential and prefix products. Time is always axis 2."""

import torch

SIGNATURE = (-1.0, -1.0, -1.0, 1.0, 1.0, 1.0)
ROWS, COLS = torch.triu_indices(6, 6, offset=1)


def generator_table():
    """The 15 basis generators, (15, 6, 6): six rotations and nine boosts."""
    table = torch.zeros(15, 6, 6)
    table[torch.arange(15), ROWS, COLS] = 1.0
    return (table - table.mT) * torch.tensor(SIGNATURE)


def expm_taylor(omega, order=6, squarings=3):
    """Scaling and squaring with fixed counts; the emitter bounds the norm."""
    eye = torch.eye(6, dtype=omega.dtype, device=omega.device)
    small = omega / 2**squarings
    out = eye + small / order
    for k in range(order - 1, 0, -1):
        out = eye + small @ out / k
    for _ in range(squarings):
        out = out @ out
    return out


def prefix_products(rotors):
    """R_t ... R_1 for every t, in log2(T) rounds."""
    span = 1
    while span < rotors.size(2):
        tail = rotors[:, :, span:] @ rotors[:, :, :-span]
        rotors = torch.cat([rotors[:, :, :span], tail], dim=2)
        span *= 2
    return rotors


def wedge(u, v):
    return u[..., ROWS] * v[..., COLS] - u[..., COLS] * v[..., ROWS]
