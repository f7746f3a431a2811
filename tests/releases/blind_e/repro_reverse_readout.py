"""The inverse problem: recover x_t from the connection B_t at the same site.

python repro_reverse_readout.py --text "any sentence you like"
python repro_reverse_readout.py --heldout eval_slice_invert_heldout.npz
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from model_v2 import load

HERE = Path(__file__).resolve().parent


@torch.no_grad()
def record(model, x):
    """[Bs|Bq|Bk] at each site, rounded to half precision."""
    return torch.einsum("rbtna->btrna", model.Phi(x)).flatten(2).half().float()


def invert(w, xi):
    """The probe's logits."""
    z = torch.tanh(torch.einsum("hA,...A->...h", w["W1"], xi) + w["b1"])
    return torch.einsum("vh,...h->...v", w["W2"], z) + w["b2"]


@torch.no_grad()
def score(model, w, x):
    """Top-1, top-5 and cross-entropy in bits, averaged over the sites of x."""
    total = torch.zeros(3, dtype=torch.float64)
    for rows in x.split(4):
        log_p = invert(w, record(model, rows)).log_softmax(-1)
        hit = log_p.topk(5).indices == rows[..., None]
        bits = -log_p.gather(-1, rows[..., None]).double() / math.log(2)
        total += torch.stack([hit[..., 0].sum().double(), hit.sum().double(), bits.sum()])
    return (total / x.numel()).tolist()


def heldout(model, w, card, path):
    data = np.load(path)
    x = torch.from_numpy(data["ids"].astype(np.int64))
    source = torch.from_numpy(data["src_id"].astype(np.int64))
    print(f"{'source':<12} {'top-1':>9} {'stored':>9}")
    for index, name in enumerate(data["sources"].tolist()):
        top1 = score(model, w, x[source == index])[0]
        print(f"{name:<12} {top1:9.6f} {card['per_source'][name]:9.6f}")
    line = "{}: top-1 {:.6f}  top-5 {:.6f}  CE {:.6f} bits  ({} sites)"
    print(line.format("six sources", *score(model, w, x), x.numel()))
    print(line.format("stored, with chat", *(card[k] for k in ("top1", "top5", "ce_bits", "n"))))


def demo(model, w, text):
    if model.c.V < 50257:
        ids = list(text.encode())

        def decode(ids):
            return bytes(min(i, 255) for i in ids).decode(errors="replace")
    else:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained("gpt2")
        ids, decode = tokenizer.encode(text), tokenizer.decode
    x = torch.tensor([ids[: model.c.T]])
    guess = invert(w, record(model, x)).argmax(-1)
    print(f"in   {decode(x[0].tolist())!a}")
    print(f"out  {decode(guess[0].tolist())!a}")
    print(f"top-1 {(guess == x).double().mean():.6f}  ({x.numel()} sites)")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ckpt", default=HERE / "cl33_oplm_chat_236m.pt")
    parser.add_argument("--probe", default=HERE / "invert_probe_chat.pt")
    parser.add_argument("--text", default="the connection remembers the path")
    parser.add_argument("--heldout", help=".npz with ids, src_id and sources")
    args = parser.parse_args()
    if not args.text:
        parser.error("--text is empty")

    model, _ = load(args.ckpt)
    probe = torch.load(args.probe, map_location="cpu", weights_only=True)
    w = {name: value.float() for name, value in probe["theta"].items()}
    if args.heldout:
        heldout(model, w, probe["card"], args.heldout)
    else:
        demo(model, w, args.text)


if __name__ == "__main__":
    main()
