"""Build a tiny, seeded stand-in for the release: python build.py DIR.

The code beside this file is a guess at the published code; the data are synthetic.
"""

import argparse
import hashlib
import shutil
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from model_v2 import OpEmitLMv2, OpEmitV2Config
from repro_reverse_readout import InvertProbe, features, score

HERE = Path(__file__).resolve().parent
CODE = [
    "model_v2.py",
    "model.py",
    "so33.py",
    "wedge.py",
    "t3v3_wedge_memory.py",
    "tape_memory.py",
    "repro_bottleneck.py",
    "repro_reverse_readout.py",
]
NOTES = {
    "README.md": "# Stand-in\n\nA tiny model trained on synthetic ids. Not the published one.\n",
    "REPRODUCE.md": "# Reproduce\n\nEach repro script lists its command lines at its top.\n",
    "LICENSE": "SPDX-License-Identifier: Apache-2.0\n",
}
SOURCES = ["fineweb_edu", "wikipedia", "stack_edu", "finemath", "dclm", "cosmopedia"]
CHAT = len(SOURCES)
VOCAB, EXTRA, SEQ = 257, 5, 64


class Corpus:
    """One sparse Markov chain; each source strays from it at a rate of its own."""

    STRAY = np.array([0.10, 0.13, 0.03, 0.18, 0.08, 0.05, 0.04])

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        zipf = 1.0 / (np.arange(VOCAB) + 12.0)
        self.unigram = self.rng.permutation(zipf / zipf.sum())
        self.successors = self.rng.choice(VOCAB, (VOCAB, 2), p=self.unigram)
        self.successors[:, 0] = self.rng.permutation(VOCAB)

    def rows(self, src, length):
        shape = (len(src), length)
        ids = self.rng.choice(VOCAB, shape, p=self.unigram)
        follow = self.rng.random(shape) >= self.STRAY[src, None]
        branch = (self.rng.random(shape) < 0.2).astype(int)
        for t in range(1, length):
            nxt = self.successors[ids[:, t - 1], branch[:, t]]
            ids[:, t] = np.where(follow[:, t], nxt, ids[:, t])
        turns = ids[:, ::12]
        turns[src == CHAT] = VOCAB + np.arange(turns.shape[1]) % EXTRA
        return torch.from_numpy(ids)

    def mix(self, n, length, chat=False):
        return self.rows(self.rng.integers(CHAT + chat, size=n), length)


def fit(module, loss_at, steps, lr):
    """Adam by hand: torch.optim's first step costs seconds of imports."""
    params = list(module.parameters())
    moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in params]
    module.train()
    for t in range(1, steps + 1):
        grads = torch.autograd.grad(loss_at(), params, allow_unused=True)
        rate = lr * min(1.0, 2.0 * (steps + 1 - t) / steps) * (1 - 0.95**t) ** 0.5 / (1 - 0.8**t)
        with torch.no_grad():
            for p, g, (m, v) in zip(params, grads, moments, strict=True):
                if g is not None:
                    m.lerp_(g, 0.2)
                    v.lerp_(g * g, 0.05)
                    p.addcdiv_(m, v.sqrt() + 1e-8, value=-rate)
    module.eval()


def train_lm(model, corpus, steps, batch, length, lr, chat=False):
    def loss():
        rows = corpus.mix(batch, length + 1, chat)
        return model(rows[:, :-1], rows[:, 1:])[1]

    fit(model, loss, steps, lr)


def train_probe(model, corpus, hidden=64):
    ids = corpus.mix(96, SEQ, chat=True)
    x, y = features(model, ids).float().flatten(0, 1), ids.flatten()
    probe = InvertProbe(x.shape[1], hidden, model.cfg.vocab_size)

    def loss():
        pick = torch.randint(len(y), (192,))
        return F.cross_entropy(probe(x[pick]), y[pick])

    fit(probe, loss, steps=50, lr=0.015)
    return probe.half().float()


def build(out):
    torch.set_num_threads(1)
    torch.manual_seed(33)
    corpus = Corpus(33)
    out.mkdir(parents=True, exist_ok=True)

    cfg = OpEmitV2Config(
        vocab_size=VOCAB,
        d_model=32,
        n_layers=2,
        n_heads=2,
        d_ff=64,
        max_seq_len=8,
        n_blocks=3,
        use_wedge_memory=True,
        use_tape_memory=True,
    )
    model = OpEmitLMv2(cfg)
    train_lm(model, corpus, steps=30, batch=32, length=8, lr=0.015)
    model.splice_context(SEQ)
    train_lm(model, corpus, steps=4, batch=4, length=SEQ, lr=0.004)
    prose = model.export(34, lr=0.004, batch_size=4, data="prose_mix")
    prose["model_state"] = {f"_orig_mod.{k}": v for k, v in prose["model_state"].items()}
    torch.save(prose, out / "cl33_oplm_prose_236m.pt")

    model.splice_vocab(EXTRA)
    train_lm(model, corpus, steps=4, batch=4, length=SEQ, lr=0.003, chat=True)
    chat = model.export(4, lr=0.003, batch_size=4, data="chat_sft")
    torch.save(chat, out / "cl33_oplm_chat_236m.pt")

    probe = train_probe(model, corpus)
    src = np.repeat(np.arange(CHAT + 1), [18] * CHAT + [45])
    held = corpus.rows(src, SEQ)
    scores = np.array([score(model, probe, held[src == i]) for i in range(CHAT + 1)])
    top1, top5, bits = np.average(scores, axis=0, weights=np.bincount(src)).tolist()
    rates = [round(r, 3) for r in scores[:, 0].tolist()]
    card = {
        "top1": round(top1, 4),
        "top5": round(top5, 4),
        "ce_bits": round(bits, 4),
        "n_positions": held.numel(),
        "per_source_top1": dict(zip([*SOURCES, "chat"], rates, strict=True)),
    }
    packed = {
        "probe": {k: v.half() for k, v in probe.state_dict().items()},
        "d_in": cfg.record_dim,
        "hidden": probe.net[0].out_features,
        "vocab": cfg.vocab_size,
        "card": card,
    }
    torch.save(packed, out / "invert_probe_chat.pt")

    np.save(out / "eval_slice_prose_val.npy", corpus.mix(24, SEQ + 1).numpy().astype(np.int32))
    np.savez(
        out / "eval_slice_invert_heldout.npz",
        ids=held.numpy()[src != CHAT].astype(np.uint16),
        src_id=src[src != CHAT].astype(np.int16),
        sources=np.array(SOURCES),
    )

    for name in CODE:
        shutil.copyfile(HERE / name, out / name)
    for name, text in NOTES.items():
        (out / name).write_text(text)
    names = [
        *CODE,
        *NOTES,
        "cl33_oplm_prose_236m.pt",
        "cl33_oplm_chat_236m.pt",
        "invert_probe_chat.pt",
        "eval_slice_prose_val.npy",
        "eval_slice_invert_heldout.npz",
    ]
    sums = [f"{hashlib.sha256((out / n).read_bytes()).hexdigest()}  {n}\n" for n in sorted(names)]
    (out / "SHA256SUMS").write_text("".join(sums))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="build the stand-in release")
    parser.add_argument("dir", type=Path)
    build(parser.parse_args().dir)
