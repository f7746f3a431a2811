"""The reversible tape.

Rotors are invertible, so a list of them is a lossless history of the state. To read it, an old
key is parallel-transported to the present along the Wilson line

    W(t, u) = R_t R_{t-1} ... R_{u+1}

and compared with the query there.
"""

import torch
from so33 import act, dot, inverse, ray
from torch import nn


def delay(x):
    """x_t -> x_{t-1}, with nothing before t = 0."""
    return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)


class Tape:
    """A state together with the rotors that made it."""

    def __init__(self, s):
        self.s, self.rotors = s, []

    def push(self, R):
        self.rotors.append(R)
        self.s = ray(act(R, self.s))
        return self.s

    def rewind(self, ticks=1):
        for _ in range(ticks):
            self.s = ray(act(inverse(self.rotors.pop()), self.s))
        return self.s


class TapeMemory(nn.Module):
    """A Boltzmann average over the last `depth` transported keys and the present one."""

    def __init__(self, n, depth):
        super().__init__()
        self.depth = depth
        self.beta = nn.Parameter(torch.ones(n))
        self.mu = nn.Parameter(torch.zeros(n, depth + 1))

    def forward(self, R, q, k):
        line = [k]
        for _ in range(self.depth):
            line.append(ray(act(R, delay(line[-1]))))
        Wk = torch.stack(line, -2)
        S = self.beta[:, None] * dot(q[..., None, :], Wk) + self.mu
        t = torch.arange(k.shape[1], device=k.device)
        lag = torch.arange(self.depth + 1, device=k.device)
        p = S.masked_fill((lag > t[:, None])[:, None], -torch.inf).softmax(-1)
        return (p[..., None] * Wk).sum(-2)
