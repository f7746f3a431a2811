"""Claim 1: perplexity with and without the state operators."""

import argparse

import numpy as np
import torch
import torch.nn.functional as F

from model_v2 import restore


@torch.no_grad()
def perplexity(net, rows):
    losses = [F.cross_entropy(net(r[None, :-1])["logits"][0], r[1:]) for r in rows]
    return torch.stack(losses).double().mean().exp().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ckpt", required=True)
    parser.add_argument("--slice", required=True)
    args = parser.parse_args()
    net = restore(args.ckpt)
    rows = torch.from_numpy(np.load(args.slice)).long()
    print(f"[data] {rows.size(0)} rows of {rows.size(1)} tokens")
    native = perplexity(net, rows)
    with net.lesion("state"):
        off = perplexity(net, rows)
    print(f"[eval] native PPL  : {native:,.6f}")
    print(f"[eval] ops-off PPL : {off:,.6f}")
    print(f"[eval] ratio       : {off / native:.6f}x")


if __name__ == "__main__":
    main()
