"""Claim 2: decode each token from the operators emitted at its position."""

import argparse
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from model_v2 import restore


class Inverter(nn.Module):
    def __init__(self, d_in, d_hidden, n_tokens):
        super().__init__()
        self.lift = nn.Linear(d_in, d_hidden)
        self.decode = nn.Linear(d_hidden, n_tokens)

    def forward(self, record):
        return self.decode(F.silu(self.lift(record)))


@torch.no_grad()
def transcript(net, tokens):
    ops = net(tokens, keep_ops=True)["ops"]
    streams = [ops[name].transpose(1, 2).flatten(2) for name in ("state", "query", "key")]
    return torch.cat(streams, -1).half().float()


@torch.no_grad()
def score(net, probe, tokens):
    logits, target = probe(transcript(net, tokens)).flatten(0, 1), tokens.flatten()
    hits = (logits.topk(5).indices == target[:, None]).double()
    return {
        "top1": hits[:, 0].mean().item(),
        "top5": hits.sum(1).mean().item(),
        "ce_bits": F.cross_entropy(logits, target).item() / math.log(2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heldout", required=True)
    parser.add_argument("--ckpt", default="cl33_oplm_chat_236m.pt")
    parser.add_argument("--probe", default="invert_probe_chat.pt")
    args = parser.parse_args()
    net = restore(args.ckpt)
    blob = torch.load(args.probe, map_location="cpu", weights_only=True)
    probe = Inverter(**blob["shape"])
    probe.load_state_dict(blob["inverter"])
    data = np.load(args.heldout)
    tokens = torch.from_numpy(data["ids"].astype(np.int64))
    for i, name in enumerate(data["sources"].tolist()):
        got = score(net, probe, tokens[data["src_id"] == i])["top1"]
        want = blob["meta"]["heldout"]["by_source"][name]["top1"]
        verdict = "ok" if abs(got - want) < 1e-3 else "MISMATCH"
        print(f"[source] {name:<12} top-1 {got:.5f}  (card {want:.3f})  {verdict}")
    total = score(net, probe, tokens)
    print("[total] top-1 {top1:.6f}  top-5 {top5:.6f}  CE {ce_bits:.6f} bits".format(**total))


if __name__ == "__main__":
    main()
