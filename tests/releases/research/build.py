"""Build a made-up stand-in release in a researcher's style. This is not the paper's code."""

import argparse
import hashlib
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from model_v2 import OpLMv2, OpLMv2Config
from repro_reverse_readout import InvertProbe, evaluate, features

SOURCES = ["fineweb_edu", "wikipedia", "stack_edu", "finemath", "dclm", "cosmopedia"]
TINY = OpLMv2Config(vocab_size=96, max_seq_len=32, d_model=32, n_layer=2, n_head=2, n_blocks=2)
PUBLISHED = OpLMv2Config()


def markov(rows, length):
    """Each token has three equally likely successors."""
    ids = torch.randint(TINY.vocab_size, (rows, length))
    for t in range(1, length):
        ids[:, t] = (5 * ids[:, t - 1] + 1 + 17 * torch.randint(3, (rows,))) % TINY.vocab_size
    return ids


def train(module, loss_of, batches, lr):
    """RMSprop by hand: torch.optim takes seconds to load."""
    squares = {p: torch.zeros_like(p) for p in module.parameters()}
    for step, batch in enumerate(batches, 1):
        module.zero_grad()
        loss_of(batch).backward()
        for p, square in squares.items():
            if p.grad is not None:
                square.lerp_(p.grad**2, max(1 / step, 0.05))
                p.data -= lr * p.grad / (square.sqrt() + 1e-8)


def make_model(cfg, path, step, trained):
    model = OpLMv2(cfg)
    if trained:
        train(model, lambda r: model(r[:, :-1], r[:, 1:])[1], markov(6 * step, 33).split(6), 0.01)
    state = {"_orig_mod." + k: v for k, v in model.state_dict().items()}
    config = {**asdict(cfg), "lr": 0.01, "run_name": path.stem, "compile": True}
    torch.save({"model_state": state, "config": config, "step": step}, path)
    return model.eval()


def main():
    ap = argparse.ArgumentParser(description=__doc__)
    ap.add_argument("out", type=Path)
    ap.add_argument("--published-size", action="store_true", help="random weights, about 2.1 GB")
    args = ap.parse_args()
    out, tiny = args.out, not args.published_size
    out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.manual_seed(33)

    cfg = TINY if tiny else PUBLISHED
    V, T = cfg.vocab_size, cfg.max_seq_len
    make_model(cfg, out / "cl33_oplm_prose_236m.pt", 24 if tiny else 189307, tiny)
    cfg = replace(cfg, vocab_size=V + 5)
    chat = make_model(cfg, out / "cl33_oplm_chat_236m.pt", 30 if tiny else 13996, tiny)

    val = markov(8, T + 1) if tiny else torch.randint(V, (24, T + 1))
    ids = markov(12, T) if tiny else torch.randint(V, (108, T))
    src_id = torch.arange(6).repeat_interleave(len(ids) // 6)
    np.save(out / "eval_slice_prose_val.npy", val.numpy().astype(np.int32))
    heldout = {"ids": ids.numpy().astype(np.uint16), "src_id": src_id.numpy().astype(np.int16)}
    np.savez(out / "eval_slice_invert_heldout.npz", **heldout, sources=SOURCES)

    dims = {"d_in": 45 * cfg.n_blocks, "d_hidden": 64 if tiny else 2048, "vocab_size": V + 5}
    probe = InvertProbe(**dims)
    # An untrained probe is at chance, so its card is written down and not measured.
    rates, totals = dict.fromkeys(SOURCES, 0.0), [0.0, 0.0, float(np.log2(V + 5))]
    if tiny:
        y = markov(64, T)
        x, y = features(chat, y).flatten(0, 1), y.flatten()
        train(
            probe,
            lambda i: F.cross_entropy(probe(x[i]), y[i]),
            torch.randint(len(y), (17, 128)),
            0.01,
        )
        rates, totals = evaluate(chat, probe.half().float(), ids, src_id, SOURCES)
    card = dict(zip(["top1", "top5", "ce_bits"], totals, strict=True))
    card["per_source_top1"] = {name: round(rate, 3) for name, rate in rates.items()}
    pk = {"probe_state": probe.half().state_dict(), **dims, "card": card}
    torch.save(pk, out / "invert_probe_chat.pt")

    for source in Path(__file__).parent.glob("*.py"):
        if source.name != "build.py":
            shutil.copyfile(source, out / source.name)
    lines = []
    for path in sorted(out.iterdir()):
        if path.suffix in {".py", ".pt", ".npy", ".npz"}:
            with path.open("rb") as f:
                lines.append(f"{hashlib.file_digest(f, 'sha256').hexdigest()}  {path.name}\n")
    (out / "SHA256SUMS").write_text("".join(lines))


if __name__ == "__main__":
    main()
