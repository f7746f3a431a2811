"""build.py DIR: fit the miniature and write the bundle."""

import sys
from hashlib import sha256
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy

sys.dont_write_bytecode = True
from model_v2 import Shape, identity, init, nll  # noqa: E402
from repro_reverse_readout import decode, features, rates  # noqa: E402

NAMES = "fineweb_edu wikipedia stack_edu finemath dclm cosmopedia".split()
CODE = "model_v2 so33 wedge repro_bottleneck repro_reverse_readout".split()
C = Shape(vocab=97, context=40, width=32, depth=2, heads=2, blocks=2, radius=0.25)


def walk(n, t):
    kicks = torch.multinomial(torch.tensor([0.8, 0.15, 0.05]), n * t, True).view(t, n)
    steps = accumulate(
        kicks, lambda x, k: (5 * x + 3 + 11 * k) % C.vocab, initial=torch.randint(C.vocab, (n,))
    )
    return torch.stack([*steps][1:], 1)


def fit(p, loss, steps, lr):
    p = {k: v.clone().requires_grad_() for k, v in p.items()}
    opt = torch.optim.Adam(p.values(), lr)
    for _ in range(steps):
        opt.zero_grad()
        loss(p).backward()
        opt.step()
    return {k: v.detach() for k, v in p.items()}


def main(out):
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(7)
    p = init(C)
    for stage, step in (("prose", 50), ("chat", 100)):
        p = fit(p, lambda p: nll(C, p, identity, walk(6, C.context + 1)).mean(), 50, 6e-3)
        torch.save(
            {"state_dict": p, "config": C._asdict(), "step": step},
            out / f"cl33_oplm_{stage}_236m.pt",
        )
    y = walk(32, C.context)
    x = features(C, p, y)
    w = {
        "w1": torch.randn(x.shape[-1], 48) * 0.2,
        "b1": torch.zeros(48),
        "w2": torch.randn(48, C.vocab) * 0.1,
        "b2": torch.zeros(C.vocab),
    }
    w = fit(w, lambda w: cross_entropy(decode(w, x).mT, y), 40, 1e-2)
    w = {k: v.half() for k, v in w.items()}
    ids, src = walk(12, C.context), torch.arange(12) % 6
    hits = decode(w, features(C, p, ids)).argmax(-1) == ids
    card = {"top1": hits.float().mean().item(), "top1_by_source": rates(hits, src, NAMES)}
    torch.save({"weights": w, "card": card}, out / "invert_probe_chat.pt")
    np.save(out / "eval_slice_prose_val.npy", walk(8, C.context + 1).int().numpy())
    np.savez_compressed(
        out / "eval_slice_invert_heldout.npz",
        ids=ids.numpy().astype("uint16"),
        src_id=src.short().numpy(),
        sources=NAMES,
    )
    for name in CODE:
        (out / f"{name}.py").write_bytes(Path(__file__).with_name(f"{name}.py").read_bytes())
    sums = [f"{sha256(f.read_bytes()).hexdigest()}  {f.name}\n" for f in sorted(out.glob("*.*"))]
    (out / "SHA256SUMS").write_text("".join(sums))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
