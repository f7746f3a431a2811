"""Split-signature algebra. Coefficients: 3 time rotations, 3 space rotations, 9 boosts."""

import torch


def _cross_matrix(w):
    x, y, z = w.unbind(-1)
    o = torch.zeros_like(x)
    return torch.stack((o, -z, y, z, o, -x, -y, x, o), -1).unflatten(-1, (3, 3))


def hat(b):
    """[..., 15] -> [..., 6, 6], as [[A, C], [C^T, D]] with A and D antisymmetric."""
    c = b[..., 6:].unflatten(-1, (3, 3))
    upper = torch.cat((_cross_matrix(b[..., :3]), c), -1)
    lower = torch.cat((c.transpose(-1, -2), _cross_matrix(b[..., 3:6])), -1)
    return torch.cat((upper, lower), -2)


def lower_index(v):
    return torch.cat((-v[..., :3], v[..., 3:]), -1)


def act(b, v, terms=10):
    """exp(hat(b)) v as a series on the vector, so the rotor is never formed."""
    omega, term = hat(b), v
    for n in range(1, terms):
        term = (omega * term[..., None, :]).sum(-1) / n
        v = v + term
    return v


def transport(b, start):
    """s_t = R_t s_(t-1) along axis 0, in double precision because boosts compound."""
    s, trail = start.double()[..., None], []
    for rotor in torch.linalg.matrix_exp(hat(b).double()):
        s = rotor @ s
        trail.append(s[..., 0])
    trail = torch.stack(trail)
    return (trail / trail.norm(dim=-1, keepdim=True)).to(b.dtype)
