"""Claim 1: perplexity with and without Bs.

python repro_bottleneck.py --ckpt cl33_oplm_chat_236m.pt --slice eval_slice_prose_val.npy
python repro_bottleneck.py --ckpt cl33_oplm_prose_236m.pt
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from model_v2 import load_checkpoint

HERE = Path(__file__).resolve().parent
EVAL_KW = {"use_tape": True, "tape_topk": 8, "mem_scale": 1.0}  # as served


def wikitext_rows(seq_len):
    from datasets import load_dataset
    from transformers import GPT2TokenizerFast

    text = "\n\n".join(load_dataset("wikitext", "wikitext-103-raw-v1", split="test")["text"])
    ids = torch.tensor(GPT2TokenizerFast.from_pretrained("gpt2")(text)["input_ids"])
    return ids.unfold(0, seq_len + 1, seq_len)


@torch.no_grad()
def perplexity(model, rows, batch, device, **kw):
    total = 0.0
    for chunk in rows.split(batch):
        chunk = chunk.to(device)
        logits, _, _ = model(chunk[:, :-1], **EVAL_KW, **kw)
        total += F.cross_entropy(
            logits.flatten(0, 1).float(), chunk[:, 1:].flatten(), reduction="sum"
        ).item()
    return math.exp(total / rows[:, 1:].numel())


def main():
    ap = argparse.ArgumentParser(description="perplexity with and without Bs")
    ap.add_argument("--ckpt", required=True)
    ap.add_argument("--slice", help=".npy of token ids; WikiText-103 test if left out")
    ap.add_argument("--batch", type=int, default=4)
    ap.add_argument("--max-rows", type=int, default=40)
    ap.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    ap.add_argument("--verbose", action="store_true")
    args = ap.parse_args()

    model, step = load_checkpoint(args.ckpt, args.device, verbose=args.verbose)
    source = args.slice
    if source is None and model.cfg.vocab_size < 50257:
        source = HERE / "eval_slice_prose_val.npy"
        print("note: this vocabulary is too small for WikiText; scoring the shipped slice instead")
    if source is None:
        rows = wikitext_rows(model.cfg.seq_len)[: args.max_rows]
    else:
        rows = torch.from_numpy(np.load(source).astype(np.int64))
    print(
        f"{Path(args.ckpt).name}: step {step}, {model.n_params()} params, ids {tuple(rows.shape)}"
    )

    native = perplexity(model, rows, args.batch, args.device)
    off = perplexity(model, rows, args.batch, args.device, ablate_ops=True)
    print(f"native PPL  : {native:.6f}")
    print(f"ops-off PPL : {off:.6f}")
    print(f"ratio       : {off / native:.6f}x")


if __name__ == "__main__":
    main()
