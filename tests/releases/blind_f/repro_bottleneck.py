"""Claim 1: perplexity as trained, and again with the state operators zeroed.

python repro_bottleneck.py --ckpt cl33_oplm_chat_236m.pt --slice eval_slice_prose_val.npy
python repro_bottleneck.py --ckpt cl33_oplm_prose_236m.pt      # WikiText-103 test
"""

import argparse
import math

import numpy as np
import torch
import torch.nn.functional as F
from model_v2 import OpEmitLMv2, OpEmitV2Config


def load_model(path, device):
    ck = torch.load(path, map_location="cpu", weights_only=True)
    known = OpEmitV2Config.__dataclass_fields__
    cfg = OpEmitV2Config(**{k: v for k, v in ck["config"].items() if k in known})
    model = OpEmitLMv2(cfg)
    model.load_state_dict({k.replace("_orig_mod.", ""): v for k, v in ck["model_state"].items()})
    return model.to(device).eval(), cfg, ck["step"]


def wikitext_rows(seq, n_rows):
    from datasets import load_dataset
    from transformers import GPT2TokenizerFast

    tok = GPT2TokenizerFast.from_pretrained("gpt2")
    ds = load_dataset("wikitext", "wikitext-103-raw-v1", split="test")
    ids = tok("\n\n".join(t for t in ds["text"] if t.strip()))["input_ids"]
    return torch.tensor(ids).unfold(0, seq + 1, seq)[:n_rows]


@torch.no_grad()
def perplexity(model, rows, device, batch, ops_off):
    nll, count = 0.0, 0
    for chunk in rows.split(batch):
        x, y = chunk[:, :-1].to(device), chunk[:, 1:].to(device)
        Bs, Bq, Bk = model.emit(x)
        if ops_off:
            Bs = torch.zeros_like(Bs)
        feats, _ = model.assemble(Bs, Bq, Bk)
        logits = model.readout(model.read_norm(feats))
        nll += F.cross_entropy(logits.flatten(0, 1).float(), y.flatten(), reduction="sum").item()
        count += y.numel()
    return math.exp(nll / count)


def main():
    ap = argparse.ArgumentParser(description="operator bottleneck ablation")
    ap.add_argument("--ckpt", required=True)
    ap.add_argument("--slice", default=None, help=".npy of token ids, one window per row")
    ap.add_argument("--seq", type=int, default=1024)
    ap.add_argument("--n-rows", type=int, default=40, help="WikiText windows to score")
    ap.add_argument("--batch", type=int, default=2)
    ap.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = ap.parse_args()

    model, cfg, step = load_model(args.ckpt, args.device)
    print(f"loaded {args.ckpt}: step {step}, {model.param_count()['total']:,} params")
    if args.slice:
        rows = torch.from_numpy(np.load(args.slice).astype(np.int64))
    elif cfg.vocab_size < 50257:
        ap.error("WikiText needs a GPT-2 vocabulary and this checkpoint has none; pass --slice")
    else:
        rows = wikitext_rows(min(args.seq, cfg.max_seq_len), args.n_rows)
    print(f"data: {args.slice or 'WikiText-103 test'}, {rows.shape[0]} x {rows.shape[1]} ids")

    native = perplexity(model, rows, args.device, args.batch, ops_off=False)
    off = perplexity(model, rows, args.device, args.batch, ops_off=True)
    print(f"native PPL  : {native:.6f}")
    print(f"ops-off PPL : {off:.6f}")
    print(f"ratio       : {off / native:.6f}x")


if __name__ == "__main__":
    main()
