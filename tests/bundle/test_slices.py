import io

import numpy as np
import pytest

from cl33.api import AuditError, Slice, open_bundle
from cl33.bundle import slices
from cl33.bundle.slices import read_slice
from cl33.text.windows import windows

IDS = np.array([[0, 50261, 7], [1, 2, 3]])


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i4", "<i8"])
def test_any_integer_type_gives_the_same_ids(tmp_path, dtype):
    np.save(tmp_path / "s.npy", np.asfortranarray(IDS.astype(dtype)))
    found = read_slice(tmp_path / "s.npy", "s.npy")
    assert found.ids.tolist() == IDS.tolist() and found.sha256 == Slice("", IDS).sha256


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (IDS.astype(float), "float64"),
        (np.array([[1, -100]]), "negative id -100"),
        (np.array([[1, 2**32 + 1]]), "beyond any vocabulary"),
        (IDS[0], r"shape \(3,\)"),
        (IDS[:0], "shape"),
        (np.array([[{}]]), "not a .npy"),
    ],
)
def test_what_is_not_ids_is_refused_by_name(tmp_path, array, cause):
    np.save(tmp_path / "s.npy", array)
    with pytest.raises(AuditError, match=f"s.npy: .*{cause}"):
        read_slice(tmp_path / "s.npy", "s.npy")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"src_id": None}, "has no src_id"),
        ({"src_id": [0]}, "one integer for each of 2 rows"),
        ({"src_id": [0, -1]}, "outside the 2 sources"),
        ({"sources": ["a", "a"]}, "distinct strings"),
    ],
)
def test_an_archive_must_label_each_row(tmp_path, change, cause):
    arrays = {"ids": IDS, "src_id": [1, 0], "sources": ["a", "b"]} | change
    np.savez(
        tmp_path / "s.npz", **{key: value for key, value in arrays.items() if value is not None}
    )
    with pytest.raises(AuditError, match=cause):
        read_slice(tmp_path / "s.npz", "s.npz")


def test_a_header_or_an_archive_that_asks_for_too_much_is_refused(tmp_path, monkeypatch):
    header = io.BytesIO()
    described = {"descr": "<i8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, described)
    (tmp_path / "s.npy").write_bytes(header.getvalue())
    monkeypatch.setattr(slices, "MAX_SLICE_BYTES", 10_000)
    np.savez_compressed(tmp_path / "s.npz", ids=np.zeros((1, 9999), int), src_id=[0], sources=["a"])
    for name in ("s.npy", "s.npz"):
        with pytest.raises(AuditError, match="expands past the limit"):
            read_slice(tmp_path / name, name)


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([[1, 67]], "id 67, beyond the vocabulary"),
        ([[1] * 34], "too long"),
        ([[1]], "no next token"),
    ],
)
def test_ids_must_fit_the_checkpoint(tiny, ids, cause):
    with pytest.raises(AuditError, match=cause):
        open_bundle(tiny).subject().on(Slice("s", np.array(ids, np.int32))).score()


def test_windows_score_no_token_twice_and_say_what_they_drop():
    rows = windows("t", list(range(6)), 2)
    assert rows.ids.tolist() == [[0, 1, 2], [2, 3, 4]] and "last 1 are not scored" in rows.protocol
    assert windows("t", [4, 5], 1024).ids.tolist() == [[4, 5]]
