"""Zeroes Bs in one block at a time, and draws what each block is worth.

python sweep_blocks.py BUNDLE PICTURE.png
"""

import sys
from functools import partial

from matplotlib.figure import Figure

from cl33.api import Record, open_bundle


def without_block(block: int, record: Record) -> Record:
    record.Bs[:, :, block] = 0  # A cut gets a copy, whose shape is (rows, time, blocks, 15).
    return record


def main(bundle: str, picture: str) -> None:
    subject = open_bundle(bundle).subject(slice="frozen")
    blocks = subject.model.emit(subject.batch([0])[:, :2]).Bs.shape[2]
    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="block", ylabel="perplexity with its Bs zeroed, over intact")
    for block in range(blocks):
        ratio = subject.ratio(partial(without_block, block))
        print(f"block {block}: {ratio:.3f}")
        axes.plot(block, ratio, "ko")
        if interval := ratio.interval():
            axes.vlines(block, *interval, color="black")
    axes.set_xticks(range(blocks))
    figure.savefig(picture)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2])
