"""Write a tiny, seeded, briefly trained stand-in for the release: python build.py DIR."""

import argparse
import hashlib
import shutil
from pathlib import Path

import numpy as np
import torch
from model_v2 import Constants, HolonomyLM, save
from repro_bottleneck import PASSAGE
from repro_reverse_readout import invert, record, score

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
SOURCES = ["cosmopedia", "dclm", "finemath", "fineweb_edu", "stack_edu", "wikipedia"]
CHAT = len(SOURCES)
C = Constants(V=256, T=64, d=32, L=1, heads=2, N=3, f=32, tape_depth=2)
SPECIALS, HIDDEN, ROWS = 5, 48, 4
PROSE_STEPS, CHAT_STEPS, PROBE_STEPS = 36, 10, 70


class Corpus:
    """Markov chains with one drift in common and a different noise level for each source."""

    def __init__(self, rng):
        self.rng = rng
        common = np.frombuffer(b" etaoinshrdlcumwfgypbvkjxqz.,", np.uint8).astype(np.int64)
        self.p = np.full(C.V, 0.25 / C.V)
        self.p[common] += 0.75 / len(common)
        self.drift = rng.choice(common, C.V + SPECIALS)
        self.drift[common] = np.roll(common, 1)
        self.noise = np.array([0.14, 0.22, 0.34, 0.26, 0.08, 0.30, 0.12])

    def rows(self, source, length):
        kicks = self.rng.choice(C.V, (len(source), length), p=self.p)
        kicked = self.rng.random(kicks.shape) < self.noise[source, None]
        chat = source == CHAT
        kicks[chat, ::8] = C.V + self.rng.integers(SPECIALS, size=kicks[chat, ::8].shape)
        kicked[chat, ::8] = True
        x = kicks.copy()
        for t in range(1, length):
            x[:, t] = np.where(kicked[:, t], kicks[:, t], self.drift[x[:, t - 1]])
        return torch.from_numpy(x)

    def mix(self, count, length, sources):
        return self.rows(np.arange(count) % sources, length)


def descend(theta, loss, steps, rate):
    """Adam on loss(step), written out because importing torch.optim's machinery is slow."""
    m, v = ([torch.zeros_like(p) for p in theta] for _ in range(2))
    for n in range(1, steps + 1):
        gradient = torch.autograd.grad(loss(n - 1), theta)
        with torch.no_grad():
            for p, g, m1, m2 in zip(theta, gradient, m, v, strict=True):
                m1.lerp_(g, 0.1)
                m2.lerp_(g * g, 0.01)
                p -= rate * m1 / (1 - 0.9**n) / ((m2 / (1 - 0.99**n)).sqrt() + 1e-8)


def train(model, corpus, sources, steps, rate):
    """Short rows for speed, and full-length ones every fifth step. A third of them are English."""

    def loss(n):
        count, length = (2, C.T + 1) if n % 5 == 4 else (8, 17)
        chains = corpus.rows(corpus.rng.integers(sources, size=count), length)
        windows = torch.tensor(list(PASSAGE)).unfold(0, length, 1)
        english = windows[torch.randint(len(windows), (count // 2,))]
        return model.action(torch.cat([chains, english]))

    descend(list(model.parameters()), lambda n: loss(n).mean(), steps, rate)


def train_probe(model, corpus):
    x = corpus.mix(84, C.T, CHAT + 1)
    xi, x = record(model, x).flatten(0, 1), x.flatten()
    w = {
        "W1": torch.randn(HIDDEN, xi.shape[1]) * xi.shape[1] ** -0.5,
        "b1": torch.zeros(HIDDEN),
        "W2": torch.randn(model.c.V, HIDDEN) * HIDDEN**-0.5,
        "b2": torch.zeros(model.c.V),
    }

    def loss(_):
        pick = torch.randint(len(x), (256,))
        return torch.nn.functional.cross_entropy(invert(w, xi[pick]), x[pick])

    descend([p.requires_grad_() for p in w.values()], loss, PROBE_STEPS, 1e-2)
    return {name: p.detach().half() for name, p in w.items()}


def build(out):
    out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.manual_seed(33)
    corpus = Corpus(np.random.default_rng(33))

    prose = HolonomyLM(C)
    train(prose, corpus, CHAT, PROSE_STEPS, 1e-2)
    save(prose, out / "cl33_oplm_prose_236m.pt", PROSE_STEPS, lr=1e-2, stage="prose")
    chat = prose.adjoin(SPECIALS)
    train(chat, corpus, CHAT + 1, CHAT_STEPS, 4e-3)
    save(chat, out / "cl33_oplm_chat_236m.pt", CHAT_STEPS, lr=4e-3, stage="chat")
    np.save(out / "eval_slice_prose_val.npy", corpus.mix(12, C.T + 1, CHAT).int().numpy())

    theta = train_probe(chat, corpus)
    w = {name: p.float() for name, p in theta.items()}
    source = np.repeat(np.arange(CHAT + 1), ROWS)
    x = corpus.rows(source, C.T)
    card = dict(zip(("top1", "top5", "ce_bits"), score(chat, w, x), strict=True), n=x.numel())
    card["per_source"] = {
        name: round(score(chat, w, rows)[0], 3)
        for name, rows in zip([*SOURCES, "chat"], x.split(ROWS), strict=True)
    }
    config = {"d_in": w["W1"].shape[1], "hidden": HIDDEN, "V": chat.c.V}
    probe = {"theta": theta, "config": config, "step": PROBE_STEPS, "card": card}
    torch.save(probe, out / "invert_probe_chat.pt")
    np.savez(
        out / "eval_slice_invert_heldout.npz",
        ids=x.numpy()[source < CHAT].astype(np.uint16),
        src_id=source[source < CHAT].astype(np.int16),
        sources=np.array(SOURCES),
    )

    for name in CODE:
        shutil.copyfile(HERE / name, out / name)
    names = [*CODE, "invert_probe_chat.pt", "cl33_oplm_prose_236m.pt", "cl33_oplm_chat_236m.pt"]
    names += ["eval_slice_prose_val.npy", "eval_slice_invert_heldout.npz"]
    lines = [f"{hashlib.sha256((out / n).read_bytes()).hexdigest()}  {n}\n" for n in sorted(names)]
    (out / "SHA256SUMS").write_text("".join(lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    build(parser.parse_args().dir)
