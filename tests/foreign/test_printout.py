import math

import pytest

from cl33.foreign.witness.run import labelled, shows, shows_loss


@pytest.mark.parametrize(
    "output",
    [
        "native PPL: 68.6\nops-off (Bs=0) PPL: 18,552.6\nratio: 270x",
        "ppl_native=68.6 ppl_ops_off=18552.6 ratio=270",
        "PPL native 68.6 | ops-off 18,552.6 | ratio 270×  (paper: native 18,552.6, ratio 314×)",
        "| native PPL | ops-off PPL | ratio |\n|--|--|--|\n| 68.6 | 18,552.6 | 270× |",
        "| native | 4.23 nats |\n| ops-off | 14.18 bits |\nratio = 270",
    ],
)
def test_each_figure_is_found_under_its_own_label_alone(output):
    native, off = labelled(output, "native"), labelled(output, "ops_off")
    assert shows_loss(native, math.log(68.62)) and not shows_loss(native, math.log(18552.6))
    assert shows_loss(off, math.log(18552.6)) and not shows_loss(off, math.log(68.62))
    assert shows(labelled(output, "ratio"), 270.4) and not shows(labelled(output, "ratio"), 314)


@pytest.mark.parametrize(
    ("output", "value"), [("top-1 0.842", 1), ("0.842", 0.843), ("1 row", 0.9)]
)
def test_another_number_is_not_taken_for_a_figure(output, value):
    assert not shows(output, value)
