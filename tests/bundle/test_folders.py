"""Which files of a folder count, how files are written, and files that never arrived whole."""

import io
import os
import resource
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from cl33.api import AuditError, verify
from cl33.bundle.checkpoints import read_checkpoint
from cl33.bundle.damage import incompleteness
from cl33.bundle.files import Section, parse_toml, read_text, replacing, write_text
from cl33.bundle.manifest import files_to_list
from cl33.bundle.slices import read_slice
from cl33.text.finding import find_documents
from cl33.text.slice_making import read_sources
from cl33.train.recipe import Source
from cl33.train.sources import documents
from tests.support import audit, cl33, rehash

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
SIDECAR = b"\0\5\x16\7\0\2\0\0Mac OS X\xb0"
LITTER = [
    "._a.txt",
    "__MACOSX/a.txt",
    ".ipynb_checkpoints/a-checkpoint.txt",
    "sub/.DS_Store",
    "sub/Thumbs.db",
    "a.txt~",
    "~$a.txt",
    ".a.txt.swp",
    ".4711.a.txt",
]


def fill(folder, names, data=None):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(name.encode() if data is None else data)


def test_documents_are_the_visible_text_files_and_the_rest_is_named(tmp_path, capsys):
    folder = tmp_path / ".itself [hidden]"
    fill(folder, ["a.txt", "B.TXT", "sub/c.txt", "notes.md", ".drafts/a.txt", *LITTER])
    (folder / "elsewhere").symlink_to(tmp_path)
    found = [path.relative_to(folder).as_posix() for path in find_documents(folder)]
    assert found == ["B.TXT", "a.txt", "sub/c.txt"]
    said = capsys.readouterr().err
    assert "left out 10 (hidden" in said and "'notes.md'" in said and "'elsewhere'" in said
    assert find_documents(folder, ".drafts/*.txt") == [folder / ".drafts" / "a.txt"]
    assert find_documents(folder, "*a.*") == [folder / "a.txt"]


def test_training_and_slicing_read_the_same_documents(tmp_path, tokenizer):
    fill(tmp_path, ["a.txt", "b.TXT"])
    fill(tmp_path, LITTER, SIDECAR)
    assert documents(Source(name="s", folder=tmp_path), tmp_path, tmp_path) == ["a.txt", "b.TXT"]
    assert tokenizer.decode(read_sources(tmp_path)["text"].tolist()) == "a.txtb.TXT"


def test_litter_is_neither_listed_nor_taken_for_weights(mine):
    listed = files_to_list(mine)
    fill(mine, [*LITTER, "._lm.pt", "._probe.pt", "._frozen.npy", "._model.py"], SIDECAR)
    assert files_to_list(mine) == listed and verify(mine) == []
    (mine / "SHA256SUMS").unlink()
    assert cl33("readout", "--ckpt", mine / "lm.pt", "--heldout", mine / "heldout.npz").code == 0
    fill(mine, [".settings"])
    assert ".settings" in files_to_list(mine)


def test_reports_written_inside_a_bundle_are_no_part_of_it(mine):
    listed = files_to_list(mine)
    outputs = {
        "claims-json": "r.json",
        "claims-md": "r.md",
        "claims-html": "r",
        "junitxml": "r.xml",
    }
    flags = [f"--{flag}={mine / 'out' / name}" for flag, name in outputs.items()]
    for _ in range(2):
        assert audit(mine, "--device=cpu", "-k", "unlisted", *flags).code == 0
    assert len(list((mine / "out").iterdir())) == 4 and files_to_list(mine) == listed
    fill(mine, ["README.md", "code.py"], (mine / "out" / "r.md").read_bytes())
    fill(mine, ["config.json"], b'{"format": 1, "layers": 2}')
    assert [found.name for found in verify(mine)] == ["README.md", "code.py", "config.json"]


def test_a_deep_key_is_refused_before_parsing_and_dots_in_text_are_not():
    class Note(Section):
        text: list[str | float]

    dots = "a." * 50
    for deep in (f"{dots}a = 1", f"[{dots}a]", "text = {" + '"=" . ' * 50 + "a = 1}"):
        with pytest.raises(AuditError, match="over 16 parts"):
            parse_toml(deep, Note, "f")
    with pytest.raises(AuditError, match="exponent"):
        parse_toml(f"text = [1e{'9' * 30}]", Note, "f")
    with pytest.raises(AuditError, match="list, not the text '1'"):
        parse_toml('text = "1"', Note, "f")
    strings = f'"\\"{dots}", \'{dots}\', """\n{dots}"""", \'\'\'\n{dots}\'\'\''
    found = parse_toml(f"text = [{strings}, {'1.5, ' * 50}] # {dots}", Note, "f")
    assert found.text[:5] == [f'"{dots}', dots, f'{dots}"', dots, 1.5]


@pytest.mark.parametrize("name", ["lm.pt", "frozen.npy", "heldout.npz"])
@pytest.mark.parametrize("cause", ["Git LFS pointer", "cut off at 300", "cut off at 0"])
def test_an_incomplete_file_is_named_with_or_without_a_manifest(mine, name, cause):
    path = mine / name
    path.write_bytes(POINTER if "LFS" in cause else path.read_bytes()[: int(cause.split()[-1])])
    before = (mine / "SHA256SUMS").read_bytes()
    for command in ("manifest", "freeze"):
        cl33(command, mine).assert_one_line(name, cause)
    assert (mine / "SHA256SUMS").read_bytes() == before
    rehash(mine)  # Even a manifest that lists the damaged bytes does not hide the cause.
    with pytest.raises(AuditError, match=f"{name}: .*{cause}"):
        (read_checkpoint if name == "lm.pt" else read_slice)(path, name)


def test_other_formats_are_recognised_when_cut_off(tmp_path):
    weights = {"w": torch.ones(40, 40)}
    save_file(weights, path := tmp_path / "model.safetensors")
    assert incompleteness(path) is None
    for size in (3000, 20):
        path.write_bytes(path.read_bytes()[:size])
        assert "cut off" in incompleteness(path)
    torch.save(weights, old := io.BytesIO(), _use_new_zipfile_serialization=False)
    (path := tmp_path / "old.pt").write_bytes(old.getvalue()[:3000])
    with pytest.raises(AuditError, match="cut off"):
        read_checkpoint(path, "old.pt")
    path.write_bytes(POINTER)
    with pytest.raises(AuditError, match="git lfs pull"):
        read_text(path)


def test_text_is_written_through_a_link_or_a_pipe(tmp_path):
    target, link = tmp_path / "elsewhere" / "report.md", tmp_path / "link.md"
    link.symlink_to(target)
    write_text(link, "first")
    target.chmod(0o600)
    write_text(link, "é")
    assert link.is_symlink() and target.read_text("utf-8") == "é"
    assert target.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_text(pipe, "piped")
        assert reader.read() == "piped"


def test_a_full_disk_gets_one_line_and_leaves_the_old_file_and_no_scratch(tmp_path):
    fill(tmp_path, ["lm.pt", ".4711.lm.pt"])
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.getsignal(signal.SIGXFSZ)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with (
            pytest.raises(AuditError, match=r"lm\.pt: cannot write: File too large"),
            replacing(tmp_path / "lm.pt") as scratch,
            scratch.open("wb") as file,
        ):
            torch.save(torch.ones(100_000), file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"lm.pt"]


def test_manifest_rewrites_only_the_manifest_and_says_what_changed(mine, tmp_path):
    def others():
        return {path: path.read_bytes() for path in mine.iterdir() if path.name != "SHA256SUMS"}

    assert "unchanged" in cl33("manifest", mine).out
    blob = (mine / "SHA256SUMS").rename(tmp_path / "blob")
    (mine / "SHA256SUMS").symlink_to(blob)
    (mine / "probe.pt").unlink()
    np.save(mine / "frozen.npy", [[1, 2]])
    fill(mine, ["README.md"])
    before, old = others(), blob.read_bytes()
    result = cl33("manifest", mine)
    changes = [line.split()[:2] for line in result.out.splitlines()[:-1]]
    assert changes == [
        ["added:", "README.md"],
        ["changed:", "frozen.npy"],
        ["removed:", "probe.pt"],
    ]
    assert result.code == 0 and verify(mine) == []
    assert others() == before and blob.read_bytes() == old
    (mine / "SHA256SUMS").write_text("nonsense")
    assert "cannot be read" in cl33("manifest", mine).out and verify(mine) == []
    cl33("manifest", mine / "nowhere").assert_one_line("no such folder")
