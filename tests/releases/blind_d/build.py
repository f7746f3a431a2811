"""
Train a baby byte-level model and its probe, then write a stand-in release folder.

$ python build.py DIR

The text comes from the standard library, so the figures move with the Python version.
"""

import hashlib
import math
import shutil
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from model import SPECIALS, encode
from model_v2 import OpLM, OpLMConfig
from repro_reverse_readout import Probe, evaluate
from torch.nn import functional as F

# -----------------------------------------------------------------------------
seed = 1337
block_size = 64
batch_size = 6
prose_iters, prose_lr = 100, 8e-3
chat_iters, chat_lr = 20, 2e-3
probe_iters, probe_lr, probe_hidden = 70, 1e-2, 64
model_args = {
    "n_layer": 2,
    "n_head": 2,
    "n_embd": 32,
    "mlp_ratio": 2,
    "n_blocks": 3,
    "n_readout": 48,
    "tape_window": 32,
    "n_pinned": 2,
}
# published source name -> what plays it here (None: the pydoc help topics)
corpora = {
    "fineweb_edu": None,
    "wikipedia": "pickletools.py",
    "stack_edu": "argparse.py",
    "finemath": "statistics.py",
    "dclm": "doctest.py",
    "cosmopedia": "configparser.py",
}
source_files = [
    "model_v2.py",
    "model.py",
    "so33.py",
    "wedge.py",
    "t3v3_wedge_memory.py",
    "tape_memory.py",
    "repro_bottleneck.py",
    "repro_reverse_readout.py",
]
docs = {
    "README.md": "# Stand-in release\n\nA tiny byte-level model under the published file names.\n",
    "REPRODUCE.md": "# Reproducing\n\nEach repro script lists its commands in its docstring.\n",
    "LICENSE": "SPDX-License-Identifier: Apache-2.0\n",
}
# -----------------------------------------------------------------------------


def squeeze(text):
    return " ".join(text.split())  # otherwise a third of the data is indentation


def load_data():
    """name -> ids, as two dicts: the first 90% of each source and the last 10%"""
    stdlib = Path(sysconfig.get_path("stdlib"))
    pages = [squeeze(topics[k]) for k in sorted(topics)]
    ids = {}
    for name, file in corpora.items():
        text = squeeze((stdlib / file).read_text(encoding="utf-8")) if file else " ".join(pages)
        ids[name] = encode(text)
    system, user, assistant, end = range(256, 260)
    ids["chat"] = []
    for topic, page in zip(sorted(topics), pages, strict=True):
        ids["chat"] += [system, *encode("Be brief."), end, user, *encode(f"Explain {topic}."), end]
        ids["chat"] += [assistant, *encode(page[:500]), end]
    ids = {k: torch.from_numpy(np.array(v, dtype=np.int64)) for k, v in ids.items()}
    train = {k: v[: len(v) * 9 // 10] for k, v in ids.items()}
    val = {k: v[len(v) * 9 // 10 :] for k, v in ids.items()}
    return train, val


def get_rows(data, names, length=block_size + 1):
    """One random window for each entry of names"""
    starts = [int(torch.randint(len(data[k]) - length, ())) for k in names]
    return torch.stack([data[k][i : i + length] for k, i in zip(names, starts, strict=True)])


def fit(net, loss_fn, iters, max_lr):
    """Adam, warmup then cosine. By hand, as torch.optim takes longer to import than we train."""
    params = list(net.parameters())
    flat = torch.nn.utils.parameters_to_vector(params).detach()
    torch.nn.utils.vector_to_parameters(flat, params)  # the params are now views of flat
    m, v = torch.zeros_like(flat), torch.zeros_like(flat)
    net.train()
    for it in range(1, iters + 1):
        lr = max_lr * min(it / 5, 0.55 + 0.45 * math.cos(math.pi * it / iters))
        g = torch.cat([g.flatten() for g in torch.autograd.grad(loss_fn(), params)])
        g /= g.norm().clamp(min=1.0)
        m.lerp_(g, 0.1)
        v.lerp_(g * g, 0.05)
        flat.addcdiv_(m, (v / (1 - 0.95**it)).sqrt() + 1e-8, value=-lr / (1 - 0.9**it))
    net.eval()


def train_lm(model, data, names, iters, lr):
    def loss_fn():
        rows = get_rows(data, [names[i] for i in torch.randint(len(names), (batch_size,))])
        return model(rows[:, :-1], rows[:, 1:])[1]

    fit(model, loss_fn, iters, lr)
    return model.to_checkpoint(iters, learning_rate=lr, batch_size=batch_size, dataset="stdlib")


def train_probe(model, data):
    rows = get_rows(data, list(data) * 16, block_size)
    X, Y = model.record(rows).flatten(0, 1), rows.flatten()
    config = {"n_in": X.size(1), "n_hidden": probe_hidden, "vocab_size": model.config.vocab_size}
    probe = Probe(**config)

    def loss_fn():
        ix = torch.randint(len(X), (192,))
        return F.cross_entropy(probe(X[ix]), Y[ix])

    fit(probe, loss_fn, probe_iters, probe_lr)
    return probe.half().float(), config  # evaluate the weights as they will ship


def main(out_dir):
    out_dir.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    train, val = load_data()
    public = list(corpora)

    # prose from scratch, then chat on top of it with the special tokens and the tape
    model = OpLM(OpLMConfig(block_size=block_size, vocab_size=256, **model_args))
    prose = train_lm(model, train, public, prose_iters, prose_lr)
    model.grow_vocab(len(SPECIALS))
    model.enable_tape()
    chat = train_lm(model, train, public + ["chat"] * 4, chat_iters, chat_lr)
    probe, probe_config = train_probe(model, train)

    # the probe's card covers all seven sources; the chat rows stay out of the .npz
    counts = dict.fromkeys(public, 18) | {"chat": 45}
    rows = torch.cat([val[k][: n * block_size].view(n, block_size) for k, n in counts.items()])
    src_id = torch.repeat_interleave(torch.tensor(list(counts.values())))
    stats = evaluate(model, probe, rows)
    card = dict(zip(("top1", "top5", "ce_bits"), stats.mean(0).tolist(), strict=True))
    card["n_positions"] = rows.numel()
    card["per_source"] = {
        k: round(stats[src_id == i, 0].mean().item(), 3) for i, k in enumerate(counts)
    }
    weights = {k: w.half() for k, w in probe.state_dict().items()}

    prose["model"] = {f"_orig_mod.{k}": w for k, w in prose["model"].items()}  # as if compiled
    checkpoints = {
        "cl33_oplm_prose_236m.pt": prose,
        "cl33_oplm_chat_236m.pt": chat,
        "invert_probe_chat.pt": {
            "model": weights,
            "config": probe_config,
            "step": probe_iters,
            "eval": card,
        },
    }
    for name, ckpt in checkpoints.items():
        torch.save(ckpt, out_dir / name)
    npy, npz = "eval_slice_prose_val.npy", "eval_slice_invert_heldout.npz"
    np.save(out_dir / npy, get_rows(val, public * 4).numpy().astype(np.int32))
    keep = src_id < len(public)
    np.savez(
        out_dir / npz,
        ids=rows[keep].numpy().astype(np.uint16),
        src_id=src_id[keep].numpy().astype(np.int16),
        sources=np.array(public),
    )
    for name in source_files:
        shutil.copyfile(Path(__file__).parent / name, out_dir / name)
    for name, text in docs.items():
        (out_dir / name).write_text(text)
    names = sorted([*checkpoints, npy, npz, *source_files, *docs])
    sums = [f"{hashlib.sha256((out_dir / n).read_bytes()).hexdigest()}  {n}\n" for n in names]
    (out_dir / "SHA256SUMS").write_text("".join(sums))
    print(f"wrote {len(names) + 1} files to {out_dir}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python build.py DIR")
    main(Path(sys.argv[1]))
