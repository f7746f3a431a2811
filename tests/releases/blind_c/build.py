"""Write a tiny seeded stand-in for the release: python build.py DIR."""

import argparse
import hashlib
import shutil
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from model_v2 import OpLMv2, OpLMv2Config, load_checkpoint
from repro_reverse_readout import InvertProbe, capture, score_rows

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
    "README.md": "A tiny stand-in trained on synthetic ids, not the published model.\n",
    "REPRODUCE.md": "Each repro script lists its command lines at the top.\n",
    "LICENSE": "Placeholder: a test fixture, under the licence of the repository that built it.\n",
}
SOURCES = ["fineweb_edu", "dclm", "cosmopedia", "finemath", "stack_edu", "wikipedia"]
VOCAB, SPECIALS, SEQ = 257, 5, 64
CONFIG = {
    "vocab_size": VOCAB,
    "block_size": SEQ,
    "d_model": 32,
    "n_layers": 2,
    "n_heads": 2,
    "ff_mult": 2,
    "dropout": 0.02,
    "pos_mode": "rope",
    "n_blocks": 3,
    "op_squash": "tanh",
    "op_cap": 0.8,
    "boost_cap": 0.25,
    "op_noise": 0.01,
    "attn_alibi": True,
    "attn_learn_temp": True,
    "use_wedge_memory": True,
    "wedge_decay": 0.8,
    "use_tape_memory": True,
    "tape_d_key": 12,
    "tape_d_out": 12,
    "tape_window": 48,
    "tape_pinned": 2,
    "tower_max_grade": 3,
    "tower_direct_ops": True,
    "tower_invariants": True,
    "d_readout": 48,
    "readout_glu": True,
    "logit_softcap": 30.0,
    "z_loss": 1e-4,
}
TRAINER = {"lr": 0.012, "batch_size": 24, "compile": True, "aux_next_op": 0.0, "resume": None}


class Corpus:
    """One successor table; each source strays from it at its own rate. Source 6 is chat."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        weight = 1 / (np.arange(VOCAB) + 6.0)
        self.unigram = self.rng.permutation(weight / weight.sum())
        self.successor = self.rng.choice(VOCAB, (VOCAB, 2), p=self.unigram)
        self.stray = np.array([0.08, 0.12, 0.05, 0.2, 0.03, 0.1, 0.06])

    def rows(self, src, length):
        rng, shape = self.rng, (len(src), length)
        ids = rng.integers(VOCAB, size=shape)
        keep = rng.random(shape) < self.stray[src][:, None]
        branch = (rng.random(shape) < 0.2).astype(int)
        for t in range(1, length):
            ids[:, t] = np.where(keep[:, t], ids[:, t], self.successor[ids[:, t - 1], branch[:, t]])
        special = (src == 6)[:, None] & (rng.random(shape) < 0.1)
        return torch.from_numpy(np.where(special, VOCAB + rng.integers(SPECIALS, size=shape), ids))

    def mix(self, n, length, chat=False):
        return self.rows(self.rng.integers(6 + chat, size=n), length)


def fit(module, loss_fn, steps, lr):
    """Adam by hand: the first use of torch.optim costs a large part of the time allowed."""
    params = [p for p in module.parameters() if p.requires_grad]
    sizes = [p.numel() for p in params]
    m, v = torch.zeros(sum(sizes)), torch.zeros(sum(sizes))
    module.train()
    for t in range(1, steps + 1):
        g = torch.cat([x.flatten() for x in torch.autograd.grad(loss_fn(), params)])
        m.lerp_(g, 0.2)
        v.lerp_(g * g, 0.02)
        rate = lr * min(1.0, 3 * (1 - (t - 1) / steps))
        update = rate * (m / (1 - 0.8**t)) / ((v / (1 - 0.98**t)).sqrt() + 1e-8)
        for p, u in zip(params, update.split(sizes), strict=True):
            p.data.sub_(u.view_as(p))
    module.eval()


def train_lm(model, corpus, steps, lr, batch, length, chat=False):
    def loss():
        rows = corpus.mix(batch, length + 1, chat)
        return model(rows[:, :-1], targets=rows[:, 1:], use_tape=True)[1]

    # The series is cheaper to differentiate than matrix_exp and agrees with it at this size.
    model.cfg.rotor_mode, model.cfg.scan_impl = "taylor", "doubling"
    fit(model, loss, steps, lr)
    model.cfg.rotor_mode, model.cfg.scan_impl = "expm", "loop"


def save(model, path, step, run_name):
    width = 15 * model.cfg.n_blocks
    state = {
        **model.state_dict(),
        "aux_next_op.weight": 0.02 * torch.randn(width, model.cfg.d_readout),
    }
    config = {**model.cfg.to_dict(), **TRAINER, "run_name": run_name}
    torch.save(
        {
            "model_state": {f"_orig_mod.{k}": v for k, v in state.items()},
            "config": config,
            "step": step,
        },
        path,
    )


def extend_vocab(prose):
    chat = OpLMv2({**prose.cfg.to_dict(), "vocab_size": VOCAB + SPECIALS})
    state, fresh = prose.state_dict(), chat.state_dict()
    for key in ("emitter.tok_emb.weight", "lm_head.weight"):
        state[key] = torch.cat([state[key], fresh[key][VOCAB:]])
    chat.load_state_dict(state)
    return chat


def build_probe(model, corpus, out):
    ids = corpus.mix(32, SEQ, chat=True)
    x, y = capture(model, ids).flatten(0, 1), ids.flatten()
    dims = {"d_in": x.shape[1], "d_hidden": 64, "vocab": VOCAB + SPECIALS}
    probe = InvertProbe(**dims)

    def loss():
        pick = torch.randint(len(y), (256,))
        return F.cross_entropy(probe(x[pick]), y[pick])

    fit(probe, loss, 70, 0.02)
    state = {k: v.half() for k, v in probe.state_dict().items()}
    probe.load_state_dict(state)

    src = np.concatenate([np.repeat(np.arange(6), 3), np.full(6, 6)])
    held = corpus.rows(src, SEQ)
    rows = score_rows(model, probe, held)
    top1, top5, bits = rows.mean(0).tolist()
    rates = {
        name: round(rows[src == n, 0].mean().item(), 3) for n, name in enumerate([*SOURCES, "chat"])
    }
    card = {
        "top1": top1,
        "top5": top5,
        "ce_bits": bits,
        "n_positions": held.numel(),
        "per_source": rates,
    }
    torch.save({"probe_state": state, **dims, "card": card}, out / "invert_probe_chat.pt")
    np.savez(
        out / "eval_slice_invert_heldout.npz",
        ids=held.numpy()[src < 6].astype(np.uint16),
        src_id=src[src < 6].astype(np.int16),
        sources=np.array(SOURCES),
    )


def build(out):
    out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.manual_seed(33)
    corpus = Corpus(33)

    prose = OpLMv2(OpLMv2Config.from_dict(CONFIG))
    train_lm(prose, corpus, 32, TRAINER["lr"], TRAINER["batch_size"], 12)
    save(prose, out / "cl33_oplm_prose_236m.pt", 32, "r16_prose")
    chat = extend_vocab(prose)
    train_lm(chat, corpus, 5, 0.004, 4, SEQ, chat=True)
    save(chat, out / "cl33_oplm_chat_236m.pt", 5, "r17_chat")

    np.save(out / "eval_slice_prose_val.npy", corpus.mix(12, SEQ + 1).numpy().astype(np.int32))
    build_probe(load_checkpoint(out / "cl33_oplm_chat_236m.pt")[0], corpus, out)

    for name in CODE:
        shutil.copyfile(HERE / name, out / name)
    for name, text in NOTES.items():
        (out / name).write_text(text)
    data = [
        "cl33_oplm_prose_236m.pt",
        "cl33_oplm_chat_236m.pt",
        "invert_probe_chat.pt",
        "eval_slice_prose_val.npy",
        "eval_slice_invert_heldout.npz",
    ]
    lines = [
        f"{hashlib.sha256((out / n).read_bytes()).hexdigest()}  {n}\n"
        for n in sorted([*CODE, *NOTES, *data])
    ]
    (out / "SHA256SUMS").write_text("".join(lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    build(parser.parse_args().dir)
