import numpy as np
import pytest

from cl33.bundle import overlap
from cl33.bundle.overlap import overlap_caution, without_shared_runs
from cl33.bundle.slices import Slice
from tests.support import arrays_of, audit, rehash

IDS = np.random.default_rng(0).integers(50257, size=(6, 200), dtype=np.int32)


@pytest.mark.parametrize(("shared", "is_found"), [(63, False), (64, True), (150, True)])
def test_a_shifted_copy_is_found_within_a_slice_and_between_two(shared, is_found):
    ids = IDS.copy()
    ids[4, 7 : 7 + shared] = ids[1, 40 : 40 + shared]
    within = overlap_caution(Slice("a", ids), [])
    between = overlap_caution(Slice("a", ids[:3]), [Slice("b", ids[3:])])
    assert within.startswith("2 of 6 rows share a run of 64 tokens with another row") == is_found
    assert between.startswith("1 of 3 rows share a run of 64 tokens with a row of b") == is_found


@pytest.mark.parametrize("block", [50, 1 << 20])
def test_exactly_the_long_shared_runs_leave_a_stream(block, monkeypatch):
    monkeypatch.setattr(overlap, "BLOCK", block)
    own, short = IDS[0], IDS[3, :63]
    stream = np.concatenate([IDS[2, 5:69], own[:90], IDS[4], short, own[90:], IDS[5, 100:]])
    kept = without_shared_runs(stream, Slice("held", IDS[2:]))
    assert kept.tolist() == [*own[:90], *short, *own[90:]]


def test_a_row_that_repeats_itself_is_no_copy_of_another():
    assert not overlap_caution(Slice("a", np.tile(IDS[:, :70], 3)), [Slice("b", IDS[:, :9])])


def test_near_copies_are_a_caution_and_no_failure(mine):
    with arrays_of(mine / "heldout.npz") as arrays:
        arrays["ids"] = IDS.reshape(-1, 50)[:, :32] % 67
        arrays["ids"][5, :30] = np.load(mine / "frozen.npy")[2, 3:]
    rehash(mine)
    row = audit(mine, "-k", "heldout-distinct").rows["heldout-distinct"]
    assert row["verdict"] == "pass" and row["caution"].startswith("1 of 24 rows share a run of 16")
    assert "a row of frozen.npy" in row["caution"]
