"""Claim 2: decode each token from its operators alone."""

import argparse
import math

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

from repro_bottleneck import load_model


class InvertProbe(nn.Module):
    def __init__(self, d_in, d_hidden, vocab_size):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(d_in, d_hidden), nn.Linear(d_hidden, vocab_size)

    def forward(self, x):
        return self.fc2(F.gelu(self.fc1(x)))


@torch.no_grad()
def features(model, ids):
    return torch.cat([B.flatten(2) for B in model.emit_operators(ids)], -1).half().float()


@torch.no_grad()
def evaluate(model, probe, ids, src_id, sources):
    stats = torch.zeros(len(ids), 3, dtype=torch.float64)
    for i, row in enumerate(ids):
        logits = probe(features(model, row[None]))[0]
        hit = (logits.topk(5).indices == row[:, None]).double().mean(0)
        stats[i] = torch.tensor([hit[0], hit.sum(), F.cross_entropy(logits, row) / math.log(2)])
    per_source = {str(s): stats[src_id == i, 0].mean().item() for i, s in enumerate(sources)}
    return per_source, stats.mean(0).tolist()


def main():
    ap = argparse.ArgumentParser(description=__doc__)
    ap.add_argument("--ckpt", default="cl33_oplm_chat_236m.pt")
    ap.add_argument("--probe", default="invert_probe_chat.pt")
    ap.add_argument("--heldout", required=True)
    args = ap.parse_args()
    pk, data = torch.load(args.probe, map_location="cpu", weights_only=True), np.load(args.heldout)
    probe = InvertProbe(pk["d_in"], pk["d_hidden"], pk["vocab_size"])
    probe.load_state_dict(pk["probe_state"])
    ids, src_id = (torch.from_numpy(data[k].astype(np.int64)) for k in ("ids", "src_id"))
    rates, (top1, top5, ce) = evaluate(load_model(args.ckpt), probe, ids, src_id, data["sources"])
    for name, rate in rates.items():
        stored = pk["card"]["per_source_top1"][name]
        verdict = "ok" if abs(rate - stored) < 1e-3 else "MISMATCH"
        print(f"  {name:<12} top-1 {rate:.6f}  (card {stored:.3f})  {verdict}")
    print(f"{ids.numel():,} positions: top-1 {top1:.6f}  top-5 {top5:.6f}  CE {ce:.6f} bits")


if __name__ == "__main__":
    main()
