"""decode . emit is nearly the identity on text."""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import torch
from torch import einsum

from model_v2 import emit, load

beside = Path(__file__).with_name


def features(c, p, tokens):
    return torch.stack(emit(c, p, tokens), 2).flatten(2).half()


def decode(w, x):
    hidden = (einsum("...x,xh->...h", x.float(), w["w1"].float()) + w["b1"].float()).relu()
    return einsum("...h,hv->...v", hidden, w["w2"].float()) + w["b2"].float()


def rates(hits, src, names):
    return {str(name): hits[src == n].float().mean().item() for n, name in enumerate(names)}


def main(text, heldout):
    c, p = load(beside("cl33_oplm_chat_236m.pt"))
    probe = torch.load(beside("invert_probe_chat.pt"), map_location="cpu", weights_only=True)

    def guess(tokens):
        return decode(probe["weights"], features(c, p, tokens)).argmax(-1)

    if text is not None:
        from transformers import AutoTokenizer

        bpe = AutoTokenizer.from_pretrained("gpt2")
        print(bpe.decode(guess(torch.tensor([bpe.encode(text)]))[0]))
        return
    z = np.load(heldout)
    ids, src = (torch.as_tensor(z[k].astype("int64")) for k in ("ids", "src_id"))
    hits = torch.cat([*map(guess, ids.split(6))]) == ids
    table = {
        "stored": probe["card"]["top1_by_source"],
        "recomputed": rates(hits, src, z["sources"]),
    }
    print(f"{'top-1':<11}", *(f"{s:>12}" for s in z["sources"]))
    for label, row in table.items():
        print(f"{label:<11}", *(f"{row[s]:12.3f}" for s in z["sources"]))
    print(f"aggregate {hits.float().mean():.4f} over {hits.numel()} positions")


if __name__ == "__main__":
    cli = ArgumentParser(description=__doc__)
    mode = cli.add_mutually_exclusive_group(required=True)
    mode.add_argument("--text")
    mode.add_argument("--heldout")
    main(**vars(cli.parse_args()))
