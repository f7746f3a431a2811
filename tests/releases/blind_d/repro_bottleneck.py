"""
Perplexity with and without the state operators.

$ python repro_bottleneck.py --ckpt cl33_oplm_chat_236m.pt --slice eval_slice_prose_val.npy
$ python repro_bottleneck.py --ckpt cl33_oplm_prose_236m.pt
"""

import argparse
import math
import sysconfig
from pathlib import Path

import numpy as np
import torch
from model import encode
from model_v2 import OpLM


def off_domain_rows(block_size, n=48):
    # text that is on every machine and was not trained on
    path = Path(sysconfig.get_path("stdlib")) / "difflib.py"
    ids = torch.tensor(encode(" ".join(path.read_text(encoding="utf-8").split())))
    return ids.unfold(0, block_size + 1, block_size)[:n]


@torch.no_grad()
def estimate_loss(model, rows, batch_size, ops_off):
    total = 0.0
    for batch in rows.split(batch_size):
        _, loss = model(batch[:, :-1], batch[:, 1:], ops_off=ops_off)
        total += loss.item() * len(batch)
    return total / len(rows)


def main():
    parser = argparse.ArgumentParser(description="perplexity, native against ops-off")
    parser.add_argument("--ckpt", required=True)
    parser.add_argument("--slice", help=".npy of token rows (default: off-domain text)")
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    model, step = OpLM.from_checkpoint(args.ckpt, args.device)
    print(f"loaded {args.ckpt}: step {step}, {model.get_num_params():,} parameters")
    if args.slice:
        rows = torch.from_numpy(np.load(args.slice).astype(np.int64))
    else:
        rows = off_domain_rows(model.config.block_size)
    rows = rows.to(args.device)
    print(f"data: {args.slice or 'difflib.py'}, {rows.size(0)} rows of {rows.size(1)}")

    native = estimate_loss(model, rows, args.batch_size, ops_off=False)
    off = estimate_loss(model, rows, args.batch_size, ops_off=True)
    print(f"native:  loss {native:.6f}, ppl {math.exp(native):.6f}")
    print(f"ops-off: loss {off:.6f}, ppl {math.exp(off):.6f}")
    print(f"ratio: {math.exp(off - native):.6f}x")


if __name__ == "__main__":
    main()
