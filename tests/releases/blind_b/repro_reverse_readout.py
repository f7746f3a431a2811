"""Reverse readout: recompute the probe's card from the held-out split."""

from argparse import ArgumentParser

import numpy
import torch

from model_v2 import Cl33ForCausalLM


def features(lm, ids):
    q, k, s = lm.core.bivectors(ids).transpose(0, 1).unbind(-2)
    return torch.stack((s, q, k), 2).flatten(2).to(torch.float16)


def probe_logits(p, feats):
    hidden = torch.relu(feats.float() @ p["W1"].float() + p["b1"].float())
    return hidden @ p["W2"].float() + p["b2"].float()


def rank_and_bits(lm, p, ids):
    """Per position: how many tokens beat the true one, and its surprisal."""
    logp = probe_logits(p, features(lm, ids)).log_softmax(-1)
    true = logp.gather(-1, ids[..., None])
    return (logp > true).sum(-1).numpy(), -true[..., 0].double().numpy() / numpy.log(2)


if __name__ == "__main__":
    cli = ArgumentParser()
    cli.add_argument("--ckpt", default="cl33_oplm_chat_236m.pt")
    cli.add_argument("--probe", default="invert_probe_chat.pt")
    cli.add_argument("--heldout", required=True)
    opts = cli.parse_args()

    probe = torch.load(opts.probe, map_location="cpu", weights_only=True)
    split = numpy.load(opts.heldout)
    ids = torch.tensor(split["ids"].astype("int64"))
    rank, bits = rank_and_bits(Cl33ForCausalLM.from_checkpoint(opts.ckpt), probe, ids)

    print("| source | stored top-1 | recomputed top-1 |\n|---|---|---|")
    drifted = []
    for number, source in enumerate(split["sources"]):
        stored = probe["card"][f"top1/{source}"]
        fresh = (rank[split["src_id"] == number] == 0).mean()
        print(f"| {source} | {stored:.3f} | {fresh:.5f} |")
        if abs(fresh - stored) > 0.002:
            drifted.append(source)
    print(f"\ntop-1 = {(rank == 0).mean():.6f}\ntop-5 = {(rank < 5).mean():.6f}")
    print(f"cross-entropy (bits) = {bits.mean():.6f}")
    print("WARNING, differs from the card: " + ", ".join(drifted) if drifted else "card reproduced")
