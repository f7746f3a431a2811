"""python build.py OUT: writes a miniature release. A made-up stand-in, not the paper's code."""

import os
import random
import sys
from hashlib import sha256

import numpy
import torch

sys.dont_write_bytecode = True
from model_v2 import Cl33ForCausalLM, Cl33Settings
from repro_reverse_readout import features, probe_logits, rank_and_bits

HERE = os.path.dirname(os.path.abspath(__file__))
BASE_VOCAB = 104
CORPORA = ("cosmopedia", "dclm", "finemath", "fineweb_edu", "stack_edu", "wikipedia")
ARCH = dict(max_positions=32, emitter_dim=24, emitter_layers=2, emitter_heads=3, copies=4)
ARCH.update(readout_dim=40, max_op_norm=1.2, dropout=0.05, precision="fp32", betas=[0.9, 0.99])

random.seed(7)
torch.manual_seed(7)
torch.set_num_threads(1)
NEXT = [random.sample(range(BASE_VOCAB), 4) for _ in range(BASE_VOCAB)]


def babble(count, length):
    docs = [[random.randrange(BASE_VOCAB)] for _ in range(count)]
    for doc in docs:
        while len(doc) < length:
            doc += random.choices(NEXT[doc[-1]], weights=(12, 4, 2, 1))
    return torch.tensor(docs)


def descend(tensors, objective, steps, rate):
    """Sign of momentum, with a linear decay."""
    momenta = {t: torch.zeros_like(t) for t in tensors}
    for i in range(steps):
        objective().backward()
        with torch.no_grad():
            for t, m in momenta.items():
                t.sub_(m.mul_(0.7).add_(t.grad).sign(), alpha=rate * (1 - i / steps))
                t.grad = None


def next_token_loss():
    docs = babble(5, 33)
    return lm(docs[:, :-1], labels=docs[:, 1:]).loss


def inversion_loss():
    rows = torch.randperm(len(train_ids))[:8]
    logits = probe_logits(probe, train_feats[rows])
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), train_ids[rows])


os.makedirs(sys.argv[1], exist_ok=True)
os.chdir(sys.argv[1])

inherited = {}
for stage, vocab, steps in (("prose", BASE_VOCAB, 26), ("chat", BASE_VOCAB + 5, 8)):
    config = dict(ARCH, vocab=vocab, stage=stage)
    lm = Cl33ForCausalLM(Cl33Settings.from_dict(config))
    for key, value in inherited.items():
        lm.state_dict()[key].narrow(0, 0, value.shape[0]).copy_(value)
    descend(lm.parameters(), next_token_loss, steps, 0.01 if inherited else 0.025)
    inherited = lm.state_dict()
    # Only the core was compiled, so the prefix sits inside the key.
    state = {k.replace("core.", "core._orig_mod.", 1): v for k, v in inherited.items()}
    torch.save(dict(step=steps, config=config, state_dict=state), f"cl33_oplm_{stage}_236m.pt")
lm.eval().requires_grad_(False)

train_ids = babble(40, 32)
train_feats = features(lm, train_ids)
sizes = dict(W1=(train_feats.shape[-1], 72), b1=(72,), W2=(72, vocab), b2=(vocab,))
probe = {k: (0.1 * torch.randn(size)).requires_grad_() for k, size in sizes.items()}
descend(probe.values(), inversion_loss, 8, 0.015)
probe = {k: v.detach().half() for k, v in probe.items()}

heldout, origin = babble(12, 32), numpy.arange(12, dtype="int16") % 6
rank, bits = rank_and_bits(lm, probe, heldout)
card = {"top1": (rank == 0).mean(), "top5": (rank < 5).mean(), "bits": bits.mean()}
card.update({f"top1/{c}": (rank[origin == n] == 0).mean() for n, c in enumerate(CORPORA)})
probe["card"] = {k: round(float(v), 3) for k, v in card.items()}
torch.save(probe, "invert_probe_chat.pt")
numpy.save("eval_slice_prose_val.npy", babble(8, 33).numpy().astype("int32"))
numpy.savez_compressed(
    "eval_slice_invert_heldout.npz",
    ids=heldout.numpy().astype("uint16"),
    src_id=origin,
    sources=numpy.array(CORPORA),
)

for name in os.listdir(HERE):
    if name.endswith(".py") and name != "build.py":
        with open(os.path.join(HERE, name), "rb") as original, open(name, "wb") as copy:
            copy.write(original.read())
with open("SHA256SUMS", "w") as manifest:
    for name in sorted(os.listdir()):
        if name.endswith((".py", ".pt", ".npy", ".npz")):
            with open(name, "rb") as shipped:
                print(sha256(shipped.read()).hexdigest(), name, sep="  ", file=manifest)
