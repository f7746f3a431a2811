"""Perplexity in the emitted background, and again with Bs projected out.

python repro_bottleneck.py --ckpt cl33_oplm_chat_236m.pt --slice eval_slice_prose_val.npy
python repro_bottleneck.py --ckpt cl33_oplm_prose_236m.pt
"""

import argparse
import math

import numpy as np
import torch
from model_v2 import load

# Byte-sized models cannot read GPT-2 ids; they get this text, which they saw in training.
PASSAGE = (
    b"Carry an arrow around a closed path on a globe, never turning it, and it comes home "
    b"pointing somewhere else. The angle it has gained is the area that the path encloses. "
)


def project_out_Bs(_Phi, _x, B):
    """B^r -> P^r_p B^p, with P = diag(0, 1, 1) on the streams (s, q, k)."""
    P = torch.diag(B.new_tensor([0.0, 1.0, 1.0]))
    return torch.einsum("rp,pbtna->rbtna", P, B)


@torch.no_grad()
def perplexity(model, x):
    S = torch.cat([model.action(rows) for rows in x.split(4)])
    return math.exp(S.double().mean())


def default_text(c):
    if c.V < 50257:
        name, ids = "training passage", list(PASSAGE * (1 + 4 * c.T // len(PASSAGE)))
    else:
        from datasets import load_dataset
        from transformers import AutoTokenizer

        text = "".join(load_dataset("wikitext", "wikitext-103-raw-v1", split="test")["text"])
        name, ids = "WikiText-103 test", AutoTokenizer.from_pretrained("gpt2").encode(text)
    return name, torch.tensor(ids).unfold(0, c.T + 1, c.T)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ckpt", required=True)
    parser.add_argument("--slice", help=".npy of token ids, [rows, T + 1]")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    model, step = load(args.ckpt, args.device)
    if args.slice:
        name, x = args.slice, torch.from_numpy(np.load(args.slice).astype(np.int64))
    else:
        name, x = default_text(model.c)
    x = x.to(args.device)

    native = perplexity(model, x)
    with model.Phi.register_forward_hook(project_out_Bs):
        off = perplexity(model, x)

    print(f"step {step}, {name}, {x.shape[0]} x {x.shape[1]} ids")
    print(f"native   exp<S> = {native:.6f}")
    print(f"ops-off  exp<S> = {off:.6f}")
    print(f"ratio           = {off / native:.6f}")


if __name__ == "__main__":
    main()
