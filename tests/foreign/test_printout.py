import pytest

from cl33.errors import Unsupported
from cl33.foreign.witness.printout import read_figure


@pytest.mark.parametrize(
    "output",
    [
        "native PPL: 68.6\nops-off (Bs=0) PPL: 18,552.6\nratio: 270x",
        "ppl_native=68.6 ppl_ops_off=18552.6 ratio=270",
        "PPL native 68.6 | ops-off 18,552.6 | ratio 270×  (paper: native 61, ratio 314×)",
        "| cut | nats | perplexity |\n|--|--|--|\n| native | 4.23 | 68.6 |\n"
        "| ops-off | 9.83 | 18552.6 |\nratio ops-off / native = 270",
    ],
)
def test_the_bottlenecks_figures_are_read(output):
    figures = [read_figure(output, name) for name in ("native_ppl", "ops_off_ppl", "ratio")]
    assert figures == [68.6, 18552.6, 270] and figures[2].span == (269.5, 270.5)


@pytest.mark.parametrize(
    "output",
    [
        "dclm top-1 0.842 (card 0.999) MISMATCH",
        "dclm: stored=0.999 recomputed=0.842 top-5=0.91",
        "source\tstored\tgot\ndclm\t0.999\t0.842",
        "dclm 84.2%",
    ],
)
def test_a_measured_rate_is_told_from_a_stored_one(output):
    assert read_figure(output, "dclm") == 0.842


@pytest.mark.parametrize(
    ("output", "name"),
    [
        ("Traceback (most recent call last): line 12", "ratio"),
        ("dclm 0.999 0.842", "dclm"),
        ("native 4.23 68.6", "native_ppl"),
        ("native loss 4.23", "native_ppl"),
        ("ratio 270\nratio 106", "ratio"),
        ("expected ratio: 270", "ratio"),
        ("native nan\nratio inf", "native_ppl"),
    ],
)
def test_doubtful_output_is_not_read(output, name):
    with pytest.raises(Unsupported):
        read_figure(output, name)
