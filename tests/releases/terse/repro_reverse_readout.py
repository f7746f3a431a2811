from argparse import ArgumentParser

import numpy
import torch
from torch import nn

from net import restore

cli = ArgumentParser()
cli.add_argument("--heldout", required=True)
cli.add_argument("--probe", default="invert_probe_chat.pt")
cli.add_argument("--ckpt", default="cl33_oplm_chat_236m.pt")
opt = cli.parse_args()

blob = torch.load(opt.probe, map_location="cpu", weights_only=True)
w = blob["mlp"]
(mid, wide), ntok = w["0.weight"].shape, len(w["2.bias"])
mlp = nn.Sequential(nn.Linear(wide, mid), nn.ReLU(), nn.Linear(mid, ntok)).requires_grad_(False)
mlp.load_state_dict(w)

held = numpy.load(opt.heldout)
tok = torch.tensor(held["ids"].astype("int64"))
logp = mlp(restore(opt.ckpt)(tok)["coef"].half().float()).double().log_softmax(-1)
true = logp.gather(-1, tok[..., None])
rank = (logp > true).sum(-1).numpy()

print("source\tgot\tstored")
for i, src in enumerate(held["sources"]):
    got = (rank[held["src_id"] == i] == 0).mean()
    want = blob["meta"]["eval"]["by_source"][src]["acc"]
    print(f"{src}\t{got:.5f}\t{want:.3f}" + "\t!" * int(abs(got - want) > 0.0006))
bits = -float(true.mean()) / numpy.log(2)
print(f"acc@1={(rank < 1).mean():.7f} acc@5={(rank < 5).mean():.7f} xent_bits={bits:.7f}")
