from argparse import ArgumentParser

import numpy
import torch

from net import restore

cli = ArgumentParser()
for flag in "--ckpt", "--slice":
    cli.add_argument(flag, required=True)
opt = cli.parse_args()
net = restore(opt.ckpt)
tok = torch.tensor(numpy.load(opt.slice).astype("int64"))


def ppl():
    logp = net(tok[:, :-1])["logits"].double().log_softmax(-1)
    return float((-logp.gather(-1, tok[:, 1:, None]).mean()).exp())


base = ppl()
# the first third of the head emits Bs, and tanh(0) = 0
net.proj.weight[: 15 * net.slots] = 0
net.proj.bias[: 15 * net.slots] = 0
cut = ppl()
print(f"ppl_native={base:#.8g} ppl_ops_off={cut:#.8g} ratio={cut / base:#.8g}")
