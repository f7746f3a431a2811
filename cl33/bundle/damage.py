"""Recognises incomplete downloads: Git LFS pointers and truncated files."""

import zipfile
from pathlib import Path

import numpy as np

from cl33.bundle.inputs import reading

LFS_POINTER = b"version https://git-lfs"
WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin")
BINARY_SUFFIXES = (*WEIGHT_SUFFIXES, ".npy", ".npz", ".parquet")
LFS_CAUSE = "a Git LFS pointer in place of the file; run git lfs pull"


def cut_off_cause(path: Path) -> str:
    return f"cut off at {path.stat().st_size:,} bytes; download or copy it again"


def incompleteness(path: Path) -> str | None:
    """Returns the cause and the fix, if the file's own format proves that it is incomplete."""
    with reading(path).open("rb") as file:
        start = file.read(len(LFS_POINTER))
    if start == LFS_POINTER:
        return LFS_CAUSE
    return cut_off_cause(path) if _is_cut_off(path, start) else None


def _is_cut_off(path: Path, start: bytes) -> bool:
    if not start:
        return path.suffix in BINARY_SUFFIXES
    if start.startswith(b"PK\x03\x04"):  # A checkpoint or an .npz keeps its index at the end.
        return not zipfile.is_zipfile(path)
    if start.startswith(b"PAR1"):  # A parquet file also ends with these magic bytes.
        with path.open("rb") as file:
            file.seek(-4, 2)
            return file.read() != b"PAR1"
    if start.startswith(b"\x93NUMPY"):
        try:
            np.load(path, mmap_mode="r")
        except (ValueError, EOFError) as error:
            return "greater than file size" in str(error) or "EOF" in str(error)
    if path.suffix == ".safetensors" and start[8:9] == b"{":
        from safetensors import SafetensorError, safe_open

        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            return "incomplete" in str(error) or "header length" in str(error)
    return False
