"""The operator bottleneck: turn the transport gain down to zero and measure the damage."""

import math
from argparse import ArgumentParser

import numpy
import torch

from model_v2 import Cl33ForCausalLM

cli = ArgumentParser()
cli.add_argument("--ckpt", default="cl33_oplm_chat_236m.pt")
cli.add_argument("--slice", default="eval_slice_prose_val.npy")
opts = cli.parse_args()

lm = Cl33ForCausalLM.from_checkpoint(opts.ckpt)
windows = torch.tensor(numpy.load(opts.slice), dtype=torch.long)

ppl = {}
print("| condition | nats/token | perplexity |\n|---|---|---|")
for condition, gain in (("native", 1.0), ("ops-off", 0.0)):
    nats = 0.0
    for chunk in windows.split(4):
        loss = lm(chunk[:, :-1], labels=chunk[:, 1:], transport_gain=gain).loss
        nats += float(loss) * len(chunk) / len(windows)
    ppl[condition] = math.exp(nats)
    print(f"| {condition} | {nats:.4f} | {ppl[condition]:.6f} |")
print(f"\nbottleneck ratio = {ppl['ops-off'] / ppl['native']:.6f}")
