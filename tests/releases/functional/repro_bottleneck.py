"""Perplexity with the record intact, and with Bs silenced."""

from argparse import ArgumentParser
from functools import partial

import numpy as np
import torch

from model_v2 import identity, load, nll, silence


def wikitext(t):
    from datasets import load_dataset
    from transformers import AutoTokenizer

    text = "".join(load_dataset("wikitext", "wikitext-103-raw-v1", split="test")["text"])
    return torch.tensor(AutoTokenizer.from_pretrained("gpt2").encode(text)).unfold(0, t + 1, t)


def perplexity(c, p, rows, edit):
    return torch.cat([*map(partial(nll, c, p, edit), rows.split(3))]).double().mean().exp().item()


def main(ckpt, slice):
    c, p = load(ckpt)
    rows = torch.as_tensor(np.load(slice)).long() if slice else wikitext(c.context)
    native, off = map(partial(perplexity, c, p, rows), (identity, silence))
    print(f"{'native PPL':>12} {'ops-off PPL':>12} {'ratio':>9}")
    print(f"{native:12.3f} {off:12.3f} {off / native:8.2f}×")


if __name__ == "__main__":
    cli = ArgumentParser(description=__doc__)
    cli.add_argument("--ckpt", required=True)
    cli.add_argument("--slice")
    main(**vars(cli.parse_args()))
