"""
Read the tokens back out of the operators with a small MLP.

$ python repro_reverse_readout.py --text "any sentence you like"
$ python repro_reverse_readout.py --heldout eval_slice_invert_heldout.npz
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn as nn
from model import decode, encode
from model_v2 import OpLM
from torch.nn import functional as F

HERE = Path(__file__).parent


class Probe(nn.Module):
    def __init__(self, n_in, n_hidden, vocab_size):
        super().__init__()
        self.c_fc = nn.Linear(n_in, n_hidden)
        self.c_proj = nn.Linear(n_hidden, vocab_size)

    def forward(self, x):
        return self.c_proj(F.gelu(self.c_fc(x.float()), approximate="tanh"))


@torch.no_grad()
def evaluate(model, probe, rows, batch_size=18):
    """(n_rows, 3): each row's top-1, top-5 and cross-entropy in bits"""
    out = []
    for idx in rows.split(batch_size):
        logits = probe(model.record(idx))  # the target is the token AT this position, no shift
        top1 = logits.argmax(-1) == idx
        top5 = (logits.topk(5).indices == idx[..., None]).any(-1)
        nats = F.cross_entropy(logits.flatten(0, 1), idx.flatten(), reduction="none")
        bits = nats.view_as(idx) / math.log(2)
        out.append(torch.stack([z.double().mean(1) for z in (top1, top5, bits)], dim=1))
    return torch.cat(out).cpu()


def heldout(model, probe, card, path, device):
    data = np.load(path)
    rows = torch.from_numpy(data["ids"].astype(np.int64)).to(device)
    stats = evaluate(model, probe, rows)
    for i, name in enumerate(data["sources"].tolist()):
        got = stats[torch.from_numpy(data["src_id"] == i), 0].mean().item()
        want = card["per_source"][name]
        verdict = "ok" if abs(got - want) < 1e-3 else "MISMATCH"
        print(f"{name:12s} top1 {got:.6f} (card {want:.3f}) {verdict}")
    top1, top5, bits = stats.mean(0).tolist()
    print(f"{rows.numel()} positions: top1 {top1:.6f}, top5 {top5:.6f}, ce {bits:.6f} bits")


@torch.no_grad()
def demo(model, probe, text, device):
    idx = torch.tensor([encode(text)], device=device)
    windows = idx.split(model.config.block_size, dim=1)
    guess = torch.cat([probe(model.record(w)).argmax(-1) for w in windows], dim=1)
    print(f"input:   {text}")
    print(f"decoded: {decode(guess[0].tolist())}")
    print(f"{idx.numel()} positions: top1 {(guess == idx).float().mean().item():.6f}")


def main():
    parser = argparse.ArgumentParser(description="decode tokens from the operator record")
    parser.add_argument("--ckpt", default=HERE / "cl33_oplm_chat_236m.pt")
    parser.add_argument("--probe", default=HERE / "invert_probe_chat.pt")
    parser.add_argument("--text", default="The operators remember what was said.")
    parser.add_argument("--heldout", help=".npz with ids, src_id and sources")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if not args.text:
        parser.error("--text is empty")

    model, _ = OpLM.from_checkpoint(args.ckpt, args.device)
    ckpt = torch.load(args.probe, map_location="cpu", weights_only=True)
    probe = Probe(**ckpt["config"])
    probe.load_state_dict(ckpt["model"])  # stored in fp16, run in fp32
    probe.to(args.device).eval()
    if args.heldout:
        heldout(model, probe, ckpt["eval"], args.heldout, args.device)
    else:
        demo(model, probe, args.text, args.device)


if __name__ == "__main__":
    main()
