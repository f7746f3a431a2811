"""python build.py OUT: a terse, made-up stand-in for a release, not the paper's code."""

import os
import sys
from hashlib import sha256

import numpy
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from net import Net

if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
    sys.exit(__doc__)
here = os.path.dirname(os.path.abspath(__file__))
os.makedirs(sys.argv[1], exist_ok=True)
os.chdir(sys.argv[1])
torch.set_num_threads(1)
torch.manual_seed(7)
rng = numpy.random.default_rng(7)
follow = rng.integers(100, size=(100, 4))
names = ["cosmopedia", "dclm", "finemath", "fineweb_edu", "stack_edu", "wikipedia"]


def text(n, t):
    cols = [rng.integers(100, size=n)]
    while len(cols) < t:
        cols.append(follow[cols[-1], rng.choice(4, n, p=[0.7, 0.15, 0.1, 0.05])])
    return torch.tensor(numpy.stack(cols, 1))


def descend(mod, logits, want, rate):
    # sign descent, as loading torch.optim is slow
    ps = list(mod.parameters())
    grads = torch.autograd.grad(cross_entropy(logits.transpose(1, 2), want), ps)
    for p, g in zip(ps, grads, strict=True):
        p.data.sub_(g.sign(), alpha=rate)


for kind, ntok, steps in ("prose", 100, 24), ("chat", 105, 30):
    kw = dict(ntok=ntok, ctx=32, dim=24, depth=1, heads=3, slots=3, amp=0.35)
    net = Net(**kw)
    for b in text(6 * steps, 33).split(6):
        descend(net, net(b[:, :-1])["logits"], b[:, 1:], 0.015)
    torch.save(dict(weights=net.state_dict(), config=kw, step=steps), f"cl33_oplm_{kind}_236m.pt")

tok, src = text(12 + 48, 32), numpy.arange(12, dtype="int16") % 6
with torch.no_grad():
    z = net.eval()(tok)["coef"].half().float()
mlp = nn.Sequential(nn.Linear(z.shape[-1], 48), nn.ReLU(), nn.Linear(48, ntok))
for pick in torch.randint(12, 60, (20, 8)):  # rows 0 to 11 are held out
    descend(mlp, mlp(z[pick]), tok[pick], 0.015)
ok = (mlp.half().float()(z[:12]).argmax(-1) == tok[:12]).numpy()
by = {s: dict(acc=round(float(ok[src == i].mean()), 3), n=64) for i, s in enumerate(names)}
meta = dict(eval=dict(by_source=by, overall=dict(acc=round(float(ok.mean()), 3), n=ok.size)))
torch.save(dict(mlp=mlp.half().state_dict(), meta=meta), "invert_probe_chat.pt")

numpy.save("eval_slice_prose_val.npy", text(8, 33).int().numpy())
ids = tok[:12].numpy().astype("uint16")
numpy.savez("eval_slice_invert_heldout.npz", ids=ids, src_id=src, sources=names)
for name in "net.py", "repro_bottleneck.py", "repro_reverse_readout.py":
    with open(os.path.join(here, name), "rb") as f:
        code = f.read()
    with open(name, "wb") as f:
        f.write(code)
with open("SHA256SUMS", "w") as sums:
    for name in sorted(n for n in os.listdir() if n.endswith((".py", ".pt", ".npy", ".npz"))):
        with open(name, "rb") as f:
            print(sha256(f.read()).hexdigest(), "", name, file=sums)
