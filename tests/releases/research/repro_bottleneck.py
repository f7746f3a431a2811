"""Claim 1: perplexity with and without the state operators."""

import argparse
import math

import numpy as np
import torch

from model_v2 import OpLMv2, OpLMv2Config


def load_model(path):
    ck = torch.load(path, map_location="cpu", weights_only=True)
    model = OpLMv2(OpLMv2Config.from_dict(ck["config"]))
    model.load_state_dict({k.removeprefix("_orig_mod."): v for k, v in ck["model_state"].items()})
    print(f"loaded {path} (step {ck['step']})")
    return model.eval()


@torch.no_grad()
def perplexity(model, rows, ops_off):
    losses = [model(r[:, :-1], r[:, 1:], ops_off=ops_off)[1].item() for r in rows.split(1)]
    return math.exp(sum(losses) / len(losses))


def main():
    ap = argparse.ArgumentParser(description=__doc__)
    ap.add_argument("--ckpt", required=True)
    ap.add_argument("--slice", required=True)
    args = ap.parse_args()
    model, rows = load_model(args.ckpt), torch.from_numpy(np.load(args.slice).astype(np.int64))
    native, off = perplexity(model, rows, False), perplexity(model, rows, True)
    print(
        f"native PPL  : {native:,.6f}\nops-off PPL : {off:,.6f}\nratio       : {off / native:.7f}x"
    )


if __name__ == "__main__":
    main()
