"""Build a tiny made-up stand-in release; this is not the paper's code. Usage: build.py OUT"""

import hashlib
import shutil
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

sys.dont_write_bytecode = True
from model_v2 import RotorLanguageModel
from repro_reverse_readout import Inverter, score, transcript

SOURCES = ["fineweb_edu", "dclm", "cosmopedia", "finemath", "stack_edu", "wikipedia"]
WORDS = 96
CONFIG = {
    "n_tokens": WORDS,
    "width": 32,
    "depth": 1,
    "heads": 2,
    "n_algebras": 3,
    "tower_width": 48,
    "rot_cap": 0.9,
    "boost_cap": 0.15,
    "wedge_memory": True,
    "tape_slots": 0,
    "train_len": 32,
    "run_name": "v2_splice",
    "resume": None,
}


def sample(successors, rows, length):
    text = torch.randint(WORDS, (rows, length))
    for t in range(1, length):
        follow = successors[text[:, t - 1], torch.randint(2, (rows,))]
        text[:, t] = torch.where(torch.rand(rows) < 0.9, follow, text[:, t])
    return text


def fit(net, losses, lr):
    """RMSprop by hand: torch.optim takes longer to import than this takes to run."""
    params = [p for p in net.parameters() if p.requires_grad]
    power = [torch.zeros_like(p) for p in params]
    for step, loss in enumerate(losses, 1):
        for p, v, g in zip(params, power, torch.autograd.grad(loss, params), strict=True):
            v.lerp_(g * g, max(0.1, 1 / step))
            p.data -= lr * g / (v.sqrt() + 1e-8)


def train_stage(net, text, path):
    batches = text.split(6)
    fit(net, (F.cross_entropy(net(b[:, :-1])["logits"].mT, b[:, 1:]) for b in batches), 0.01)
    weights = {f"module.{k}": v for k, v in net.state_dict().items()}
    torch.save({"weights": weights, "config": vars(net.hp), "step": len(batches)}, path)


def main(out):
    torch.set_num_threads(1)
    torch.manual_seed(1033)
    out.mkdir(parents=True, exist_ok=True)
    successors = torch.randint(WORDS, (WORDS, 2))
    prose = RotorLanguageModel(Namespace(**CONFIG))
    train_stage(prose, sample(successors, 180, 33), out / "cl33_oplm_prose_236m.pt")

    chat = RotorLanguageModel(Namespace(**CONFIG | {"n_tokens": WORDS + 5, "run_name": "v2_sft"}))
    for name, tensor in chat.state_dict().items():
        old = prose.state_dict()[name]
        tensor[: len(old)] = old
    train_stage(chat, sample(successors, 60, 33), out / "cl33_oplm_chat_236m.pt")

    tokens = sample(successors, 48, 32)
    x, y = transcript(chat, tokens).flatten(0, 1), tokens.flatten()
    shape = {"d_in": x.size(1), "d_hidden": 64, "n_tokens": WORDS + 5}
    probe = Inverter(**shape)
    picks = torch.randint(len(y), (30, 256))
    fit(probe, (F.cross_entropy(probe(x[i]), y[i]) for i in picks), 0.006)
    probe.half().float()  # the card describes the weights as shipped

    held, src_id = sample(successors, 12, 32), np.repeat(np.arange(6, dtype=np.int16), 2)
    card = {k: round(v, 4) for k, v in score(chat, probe, held).items()}
    card["by_source"] = {
        name: {"top1": round(score(chat, probe, held[src_id == i])["top1"], 3), "rows": 2}
        for i, name in enumerate(SOURCES)
    }
    blob = {"inverter": probe.half().state_dict(), "shape": shape, "meta": {"heldout": card}}
    torch.save(blob, out / "invert_probe_chat.pt")
    ids = held.numpy().astype(np.uint16)
    np.savez(out / "eval_slice_invert_heldout.npz", ids=ids, src_id=src_id, sources=SOURCES)
    np.save(out / "eval_slice_prose_val.npy", sample(successors, 8, 33).int().numpy())

    for source in Path(__file__).parent.glob("*.py"):
        if source.name != "build.py":
            shutil.copy(source, out)
    files = sorted(f for f in out.iterdir() if f.is_file() and f.name != "SHA256SUMS")
    sums = [f"{hashlib.sha256(f.read_bytes()).hexdigest()}  {f.name}\n" for f in files]
    (out / "SHA256SUMS").write_text("".join(sums))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
