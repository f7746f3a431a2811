"""logits = read . emit, with the weights in a flat dict.

Axes: b batch, t/u time, r role (s, q, k), n block, a plane, i/j vector, h head, d/e/f width.
"""

from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import einsum
from torch.nn.functional import normalize, silu

from so33 import act, compose, exp, metric, prefix
from wedge import recall, wedge


class Shape(NamedTuple):
    vocab: int
    context: int
    width: int
    depth: int
    heads: int
    blocks: int
    radius: float


class Record(NamedTuple):
    Bs: torch.Tensor
    Bq: torch.Tensor
    Bk: torch.Tensor


def init(c):
    def w(fan, *dims):
        return torch.randn(*dims) * fan**-0.5

    d, e = c.width, c.width // c.heads
    layer = {
        "qkv": (d, 3, d, c.heads, e),
        "out": (4 * d, c.heads, e, d),
        "up": (d, 2, d, 2 * d),
        "down": (8 * d, 2 * d, d),
    }
    return {
        "embed": w(1, c.vocab, d),
        "place": w(25, c.context, d),
        **{f"{n}.{k}": w(*v) for n in range(c.depth) for k, v in layer.items()},
        "emit": w(2 * d, d, 3, c.blocks, 15),
        "origin": w(6, c.blocks, 6),
        "gamma": torch.ones(c.blocks),
        "mix": w(48 * c.blocks, c.blocks, 48, 2 * d),
        "unembed": w(2 * d, 2 * d, c.vocab),
    }


def rms(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def causal_softmax(scores):
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    return torch.where(seen, scores, -torch.inf).softmax(-1)


def layer(p, x, n):
    q, k, v = einsum("btd,rdhe->rbthe", rms(x), p[f"{n}.qkv"])
    a = causal_softmax(einsum("bthe,buhe->bhtu", q, k) * q.shape[-1] ** -0.5)
    x = x + einsum("bthe,hed->btd", einsum("bhtu,buhe->bthe", a, v), p[f"{n}.out"])
    gate, value = einsum("btd,rdf->rbtf", rms(x), p[f"{n}.up"])
    return x + einsum("btf,fd->btd", silu(gate) * value, p[f"{n}.down"])


def emit(c, p, tokens):
    x = p["embed"][tokens] + p["place"][: tokens.shape[1]]
    x = reduce(partial(layer, p), range(c.depth), x)
    return Record(*(c.radius * einsum("btd,drna->rbtna", rms(x), p["emit"]).tanh()))


def read(c, p, record):
    s = normalize(act(prefix(compose, exp(record.Bs)), p["origin"]), dim=-1)
    q, k = (act(exp(b), s) for b in (record.Bq, record.Bk))
    a = causal_softmax(einsum("btni,buni->bntu", q * metric(q), k))
    o = einsum("bntu,buni->btni", a, s)
    tower = torch.cat(
        [s, o, recall(p["gamma"].sigmoid(), q, k, s), wedge(s, o), record.Bs * (2 / c.radius)], -1
    )
    return einsum("btf,fv->btv", silu(einsum("btng,ngf->btf", tower, p["mix"])), p["unembed"])


def identity(record):
    return record


def silence(record):
    return record._replace(Bs=torch.zeros_like(record.Bs))


def nll(c, p, edit, rows):
    """Negative log-likelihood of each next token, (b, t)."""
    logp = read(c, p, edit(emit(c, p, rows[:, :-1]))).log_softmax(-1)
    return -logp.take_along_dim(rows[:, 1:, None], -1)[..., 0]


def load(path):
    blob = torch.load(path, map_location="cpu", weights_only=True)
    return Shape(**blob["config"]), blob["state_dict"]
