"""so(3,3) as pure functions, with the metric η = diag(−1, −1, −1, +1, +1, +1).

A bivector is 15 coefficients, one for each plane (i, j) with i < j. The plane e_i ∧ e_j acts on a
vector by contraction: v ↦ e_i (e_j·v) − e_j (e_i·v).
"""

import math
from itertools import combinations

import torch
from torch import Tensor

SIGNATURE = (-1.0, -1.0, -1.0, 1.0, 1.0, 1.0)
DIM = len(SIGNATURE)
PLANES = tuple(combinations(range(DIM), 2))
COEFFICIENTS = len(PLANES)

_TAYLOR = tuple(1 / math.factorial(power) for power in range(9))
# The largest norm at which the degree-8 remainder is below the type's rounding error.
_TAYLOR_RADIUS = {torch.float32: 0.6, torch.float64: 0.06}


def widened(tensor: Tensor) -> Tensor:
    """Returns a tensor of half precision in fp32, and any other as it is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def eta(like: Tensor) -> Tensor:
    """Returns the diagonal of η, (6,), with the type and device of `like`."""
    return like.new_tensor(SIGNATURE)


def _plane_signs(like: Tensor) -> Tensor:
    """Returns a matrix for each plane, (15, 6, 6), with +1 at (i, j) and −1 at (j, i)."""
    signs = torch.zeros(COEFFICIENTS, DIM, DIM)
    for index, (i, j) in enumerate(PLANES):
        signs[index, i, j], signs[index, j, i] = 1.0, -1.0
    return signs.to(like)


def generators(like: Tensor) -> Tensor:
    """Returns the basis of so(3,3), (15, 6, 6). Each G has Gᵀη + ηG = 0."""
    return _plane_signs(like) * eta(like)


def generator(bivector: Tensor) -> Tensor:
    """Turns coefficients, (..., 15), into the generator Ω, (..., 6, 6)."""
    return (bivector @ generators(bivector).flatten(1)).unflatten(-1, (DIM, DIM))


def exp(bivector: Tensor) -> Tensor:
    """Turns coefficients, (..., 15), into the rotor exp(Ω), (..., 6, 6), in fp32 or wider.

    It scales and squares, and chooses the scale for each matrix alone. So, unlike `matrix_exp`, a
    rotor does not depend on what else is in the batch, and the backward pass is cheap.
    """
    bivector = widened(bivector)
    # Ω is skew but for signs, so its singular values pair up and |coefficients| bounds the largest.
    norm = bivector.detach().norm(dim=-1, keepdim=True).nan_to_num(0.0, 0.0)
    squarings = (norm / _TAYLOR_RADIUS[bivector.dtype]).log2().ceil().clamp(min=0)
    scaled = generator(bivector * torch.exp2(-squarings))
    rotor = _taylor(scaled.reshape(-1, DIM, DIM).permute(1, 2, 0).contiguous())
    for done in range(int(squarings.max()) if squarings.numel() else 0):
        rotor = torch.where(squarings.flatten() > done, _product(rotor, rotor), rotor)
    return rotor.permute(2, 0, 1).contiguous().view_as(scaled)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies matrices stored as (6, 6, n). A CPU vectorises this over n, unlike `bmm`."""
    columns, rows = a[:, :, None].unbind(1), b.unbind()
    total = columns[0] * rows[0]
    for column, row in zip(columns[1:], rows[1:], strict=True):
        total += column * row
    return total


def _taylor(x: Tensor) -> Tensor:
    """Sums the exponential's series for x, (6, 6, n), to degree 8, as a polynomial in x³."""
    identity = torch.eye(DIM, dtype=x.dtype, device=x.device)[..., None]
    square = _product(x, x)
    cube = _product(square, x)

    def terms(start: int) -> Tensor:
        low = torch.add(_TAYLOR[start] * identity, x, alpha=_TAYLOR[start + 1])
        return torch.add(low, square, alpha=_TAYLOR[start + 2])

    return terms(0) + _product(cube, terms(3) + _product(cube, terms(6)))


def inverse(rotor: Tensor) -> Tensor:
    """Returns R⁻¹, which is ηRᵀη."""
    signs = eta(rotor)
    return signs[:, None] * rotor.mT * signs


def apply(matrix: Tensor, vector: Tensor) -> Tensor:
    """Multiplies each vector, (..., 6), by its matrix, (..., 6, 6)."""
    return (matrix @ vector[..., None])[..., 0]


def inner(a: Tensor, b: Tensor) -> Tensor:
    """Returns aᵀηb, and keeps the last axis: (..., 1)."""
    return (a * b) @ eta(a)[:, None]


def wedge(a: Tensor, b: Tensor) -> Tensor:
    """Returns the bivector a ∧ b, (..., 15), of two vectors, (..., 6)."""
    outer = (a[..., :, None] * b[..., None, :]).flatten(-2)
    return outer @ _plane_signs(a).flatten(1).T
