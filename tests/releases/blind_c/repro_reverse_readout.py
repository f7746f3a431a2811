"""Claim 2: recover each token from the operators emitted at its position.

python repro_reverse_readout.py --text "some words"
python repro_reverse_readout.py --heldout eval_slice_invert_heldout.npz
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from model_v2 import load_checkpoint
from torch import nn

HERE = Path(__file__).resolve().parent
EVAL_KW = {"use_tape": True, "tape_topk": 8, "return_ops": True}


class InvertProbe(nn.Module):
    def __init__(self, d_in, d_hidden, vocab):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(d_in, d_hidden), nn.GELU(), nn.Dropout(0.0), nn.Linear(d_hidden, vocab)
        )

    def forward(self, x):
        return self.net(x)


def load_probe(path, device):
    blob = torch.load(path, map_location="cpu", weights_only=True)
    probe = InvertProbe(blob["d_in"], blob["d_hidden"], blob["vocab"])
    probe.load_state_dict({k: v.float() for k, v in blob["probe_state"].items()}, strict=False)
    return probe.to(device).eval(), blob["card"]


@torch.no_grad()
def capture(model, ids):
    aux = model(ids, **EVAL_KW)[2]
    return torch.cat([aux[k].flatten(2) for k in ("Bs", "Bq", "Bk")], -1).half().float()


@torch.no_grad()
def score_rows(model, probe, ids, batch=6):
    """One line per row: top-1, top-5, cross-entropy in bits."""
    out = []
    for chunk in ids.split(batch):
        logits = probe(capture(model, chunk))
        hit = logits.topk(5, -1).indices == chunk.unsqueeze(-1)
        bits = F.cross_entropy(logits.transpose(1, 2), chunk, reduction="none") / math.log(2)
        out.append(
            torch.stack([hit[..., 0].double(), hit.any(-1).double(), bits.double()], -1).mean(1)
        )
    return torch.cat(out).cpu()


def heldout(model, probe, card, path, device):
    with np.load(path) as z:
        ids = torch.from_numpy(z["ids"].astype(np.int64)).to(device)
        src = torch.from_numpy(z["src_id"].astype(np.int64))
        names = [str(s) for s in z["sources"]]
    rows = score_rows(model, probe, ids)
    print(f"{'source':<14}{'top-1':>10}{'card':>8}")
    for n, name in enumerate(names):
        got, stored = rows[src == n, 0].mean().item(), card["per_source"][name]
        verdict = "ok" if abs(got - stored) < 2e-3 else "MISMATCH"
        print(f"{name:<14}{got:>10.7f}{stored:>8.3f}  {verdict}")
    top1, top5, bits = rows.mean(0).tolist()
    print(
        f"six sources ({ids.numel()} positions): "
        f"top-1 {top1:.7f}  top-5 {top5:.7f}  CE {bits:.7f} bits"
    )
    print(
        f"stored card, with chat ({card['n_positions']} positions): "
        f"top-1 {card['top1']:.7f}  top-5 {card['top5']:.7f}  CE {card['ce_bits']:.7f} bits"
    )


@torch.no_grad()
def demo(model, probe, text, device):
    if model.cfg.vocab_size >= 50257:
        from transformers import GPT2TokenizerFast

        tok = GPT2TokenizerFast.from_pretrained("gpt2")
        ids, decode = tok.encode(text), tok.decode
    else:
        ids = list(text.encode())

        def decode(seq):
            return bytes(i if i < 256 else ord("?") for i in seq).decode(errors="replace")

    ids = torch.tensor([ids[: model.cfg.seq_len]], device=device)
    guess = probe(capture(model, ids)).argmax(-1)
    print(f"input   : {decode(ids[0].tolist())!a}")
    print(f"decoded : {decode(guess[0].tolist())!a}")
    print(f"top-1 {(guess == ids).double().mean().item():.7f} over {ids.numel()} tokens")


def main():
    ap = argparse.ArgumentParser(description="decode tokens from operators")
    ap.add_argument("--ckpt", default=HERE / "cl33_oplm_chat_236m.pt")
    ap.add_argument("--probe", default=HERE / "invert_probe_chat.pt")
    ap.add_argument("--text", default="The kettle boiled twice before anyone noticed.")
    ap.add_argument("--heldout")
    ap.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = ap.parse_args()
    if not args.heldout and not args.text:
        ap.error("--text is empty")

    model, _ = load_checkpoint(args.ckpt, args.device)
    probe, card = load_probe(args.probe, args.device)
    if args.heldout:
        heldout(model, probe, card, args.heldout, args.device)
    else:
        demo(model, probe, args.text, args.device)


if __name__ == "__main__":
    main()
