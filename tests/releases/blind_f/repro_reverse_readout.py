"""Claim 2: recover the input tokens from the emitted operators.

python repro_reverse_readout.py --text "some words"
python repro_reverse_readout.py --heldout eval_slice_invert_heldout.npz
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from model_v2 import OpEmitLMv2, config_from_dict

HERE = Path(__file__).resolve().parent


class InvertProbe(nn.Module):
    def __init__(self, d_in, hidden, vocab):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(d_in, hidden), nn.GELU(), nn.Linear(hidden, vocab))

    def forward(self, x):
        return self.net(x)


class ByteTokenizer:
    """For small checkpoints, whose first 256 ids stand for bytes."""

    def encode(self, text):
        return list(text.encode())

    def decode(self, ids):
        return bytes(i if i < 256 else ord("?") for i in ids).decode(errors="replace")


def load(ckpt, probe_path, device):
    ck = torch.load(ckpt, map_location="cpu", weights_only=True)
    model = OpEmitLMv2(config_from_dict(ck["config"]))
    model.load_state_dict({k.replace("_orig_mod.", ""): v for k, v in ck["model_state"].items()})
    pk = torch.load(probe_path, map_location="cpu", weights_only=True)
    probe = InvertProbe(pk["d_in"], pk["hidden"], pk["vocab"])
    probe.load_state_dict({k: v.float() for k, v in pk["probe"].items()})
    return model.to(device).eval(), probe.to(device).eval(), pk["card"]


@torch.no_grad()
def features(model, ids):
    """[Bs|Bq|Bk] per position. The probe's training cache was fp16, so round likewise."""
    Bs, Bq, Bk = model.emit(ids)
    return torch.cat([Bs.flatten(2), Bq.flatten(2), Bk.flatten(2)], dim=-1).half()


@torch.no_grad()
def score(model, probe, ids, batch=18):
    """-> top-1, top-5, cross-entropy in bits, over all positions of ids."""
    top1 = top5 = nll = 0.0
    for x in ids.split(batch):
        logits = probe(features(model, x).float()).flatten(0, 1)
        y = x.flatten()
        hit = logits.topk(5, dim=-1).indices == y[:, None]
        top1 += hit[:, 0].sum().item()
        top5 += hit.sum().item()
        nll += F.cross_entropy(logits, y, reduction="sum").item()
    n = ids.numel()
    return top1 / n, top5 / n, nll / n / math.log(2)


def run_heldout(model, probe, card, path, device):
    z = np.load(path)
    ids = torch.from_numpy(z["ids"].astype(np.int64)).to(device)
    print(f"held-out: {ids.shape[0]} rows x {ids.shape[1]} = {ids.numel()} positions")
    print(f"{'source':<14}{'top-1':>10}{'card':>8}")
    total, ok = np.zeros(3), True
    for i, name in enumerate(z["sources"].tolist()):
        rows = ids[torch.from_numpy(z["src_id"] == i)]
        result = score(model, probe, rows)
        total += np.array(result) * len(rows) / len(ids)
        stored = card["per_source_top1"][name]
        ok &= abs(result[0] - stored) < 2e-3
        print(f"{name:<14}{result[0]:>10.6f}{stored:>8.3f}")
    print(f"aggregate: top-1 {total[0]:.6f}  top-5 {total[1]:.6f}  CE {total[2]:.6f} bits")
    print(
        f"stored card (with chat rows, {card['n_positions']} positions): "
        f"top-1 {card['top1']:.6f}  top-5 {card['top5']:.6f}  CE {card['ce_bits']:.6f} bits"
    )
    print("per-source rates:", "MATCH" if ok else "MISMATCH")


@torch.no_grad()
def run_text(model, probe, text, device):
    if model.cfg.vocab_size < 50257:
        tok = ByteTokenizer()
    else:
        from transformers import GPT2TokenizerFast

        tok = GPT2TokenizerFast.from_pretrained("gpt2")
    ids = torch.tensor([tok.encode(text)[: model.cfg.max_seq_len]], device=device)
    guess = probe(features(model, ids).float()).argmax(-1)
    print(f"input   : {tok.decode(ids[0].tolist())!r}")
    print(f"decoded : {tok.decode(guess[0].tolist())!r}")
    print(f"top-1   : {(guess == ids).float().mean().item():.6f} over {ids.numel()} tokens")


def main():
    ap = argparse.ArgumentParser(description="decode tokens from the operator stream")
    ap.add_argument("--ckpt", default=HERE / "cl33_oplm_chat_236m.pt")
    ap.add_argument("--probe", default=HERE / "invert_probe_chat.pt")
    ap.add_argument("--text", default="the operators remember what was said")
    ap.add_argument("--heldout", default=None, help=".npz with ids, src_id and sources")
    ap.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = ap.parse_args()

    model, probe, card = load(args.ckpt, args.probe, args.device)
    if args.heldout:
        run_heldout(model, probe, card, args.heldout, args.device)
    else:
        run_text(model, probe, args.text, args.device)


if __name__ == "__main__":
    main()
