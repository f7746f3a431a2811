"""Claim 1: measures perplexity with the operators intact, and with their state stream zeroed."""

import argparse
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from repro_common import DEVICE, HERE, check, load_model


def ops_off(record: Any) -> Any:
    return record._replace(Bs=torch.zeros_like(record.Bs))


def perplexity(model: Any, rows: torch.Tensor, zeroed: bool) -> float:
    """Each row of T + 1 ids scores T tokens."""
    nats = 0.0
    for row in rows.to(DEVICE).split(1):
        logits = model(row[:, :-1], use_cache=False, edit=ops_off if zeroed else None).logits
        nats += F.cross_entropy(logits[0], row[0, 1:], reduction="none").double().sum().item()
    return math.exp(nats / rows[:, 1:].numel())


def wikitext_rows(context: int) -> torch.Tensor:
    """Only this needs the `datasets` package and a network."""
    from datasets import load_dataset
    from tokenizers import Tokenizer

    lines = load_dataset("Salesforce/wikitext", "wikitext-103-raw-v1", split="test")["text"]
    ids = Tokenizer.from_file(str(HERE / "tokenizer.json")).encode("\n\n".join(lines)).ids
    return torch.tensor(ids).unfold(0, context + 1, context)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ckpt", default=str(HERE / "model.safetensors"))
    parser.add_argument("--slice", help="a .npy file of token ids; by default WikiText-103")
    options = parser.parse_args()
    model = load_model(options.ckpt)
    if options.slice:
        rows = torch.from_numpy(np.load(options.slice).astype(np.int64))
    else:
        rows = wikitext_rows(model.config.context)
    native, zeroed = perplexity(model, rows, False), perplexity(model, rows, True)
    figures = {"native perplexity": native, "ops-off perplexity": zeroed, "ratio": zeroed / native}
    for name, figure in figures.items():
        print(f"{name}: {figure:.4f}")
    if options.slice:
        check(options.slice, {name: (figure, figure) for name, figure in figures.items()})


if __name__ == "__main__":
    main()
