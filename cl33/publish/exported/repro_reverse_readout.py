"""Claim 2: a probe that sees only one position's operators names that position's token."""

import argparse
import math
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from probe import Probe
from repro_common import DEVICE, HERE, check, load_model
from tokenizers import Tokenizer

# Another CPU can tip a tie this close, so up to one position in a thousand may count either way.
TIE_MARGIN = MAX_TIED_SHARE = 1e-3


def load_probe(path: str) -> Probe:
    saved = torch.load(path, map_location="cpu", weights_only=True)
    probe = Probe(SimpleNamespace(**saved["config"]))
    probe.load_state_dict(saved["model_state"])
    return probe.eval().requires_grad_(False).to(DEVICE)


def probe_logits(model: Any, probe: Probe, row: torch.Tensor) -> torch.Tensor:
    """Maps the ids of one row, (time,), to the probe's logits, (time, vocabulary)."""
    return probe(model.emitter(row[None]).captured())[0]


def score(logits: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
    """Returns each position's bits, and how far it is inside the top 1 and the top 5: (time, 3)."""
    bits = F.cross_entropy(logits, row, reduction="none") / math.log(2)
    own, best = logits.gather(1, row[:, None]), logits.topk(6)
    rivals = best.values.masked_fill(best.indices == row[:, None], -torch.inf).topk(5).values
    return torch.cat([bits[:, None], own - rivals[:, [0, 4]]], 1).double().cpu()


def rate(name: str, leads: torch.Tensor) -> tuple[float, float]:
    """Prints the share of positive leads, and returns the range that ties allow it."""
    found, sure, possible = (
        (leads > at).double().mean().item() for at in (0, TIE_MARGIN, -TIE_MARGIN)
    )
    print(f"{name}: {found:.4f}")
    few = possible - sure <= max(1.5 / leads.numel(), MAX_TIED_SHARE)
    return (sure, possible) if few else (found, found)


def heldout(model: Any, probe: Probe, path: str) -> None:
    data = np.load(path)
    rows = torch.from_numpy(data["ids"].astype(np.int64)).to(DEVICE)
    scores = torch.stack([score(probe_logits(model, probe, row), row) for row in rows])
    leads = {"top-1 overall": scores[..., 1], "top-5 overall": scores[..., 2]}
    for index in np.unique(data["src_id"]):
        chosen = torch.from_numpy(data["src_id"] == index)
        leads[f"top-1 on {data['sources'][index]}"] = scores[chosen, :, 1]
    figures = {name: rate(name, one) for name, one in leads.items()}
    bits = scores[..., 0].mean().item()
    print(f"cross-entropy in bits: {bits:.4f}")
    check(path, figures | {"cross-entropy in bits": (bits, bits)})


def read_back(model: Any, probe: Probe, text: str) -> None:
    tokenizer = Tokenizer.from_file(str(HERE / "tokenizer.json"))
    row = torch.tensor(tokenizer.encode(text).ids[: model.config.context], device=DEVICE)
    guesses = probe_logits(model, probe, row).argmax(-1)
    print(f"read back: {tokenizer.decode(guesses.tolist())}")
    print(f"top-1: {(guesses == row).double().mean():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ckpt", default=str(HERE / "model.safetensors"))
    parser.add_argument("--probe", default=str(HERE / "probe.pt"))
    parser.add_argument("--heldout", help="a .npz file of held-out rows")
    parser.add_argument("--text", default="The operators are a transcript.")
    options = parser.parse_args()
    model, probe = load_model(options.ckpt), load_probe(options.probe)
    if options.heldout:
        heldout(model, probe, options.heldout)
    else:
        read_back(model, probe, options.text)


if __name__ == "__main__":
    main()
