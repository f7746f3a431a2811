import hashlib
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cl33.api import AuditError, verify
from cl33.bundle.manifest import format_manifest, read_manifest
from cl33.bundle.tree import File
from tests.support import ROOT, cl33, flip_a_bit, rehash

H = hashlib.sha256(b"x").hexdigest()


@pytest.mark.parametrize(
    "text",
    [
        f"{H}  a b.pt\n",
        f"{H}  a b.pt",
        f"\ufeff{H}  a b.pt\r\n",
        f"{H} *a b.pt  \n",
        f"{H} a b.pt\n",
        f"{H}\ta b.pt\n",
        f"  {H.upper()}  ./a b.pt\n\n",
        f"SHA256 (a b.pt) = {H}\n",
        f"SHA2-256(a b.pt)= {H}\n",
        f"# made today\n{H}  a b.pt\n{H}  ./a b.pt\n",
    ],
)
def test_every_dialect_reads_alike(tmp_path, text):
    (tmp_path / "m").write_bytes(text.encode())
    assert read_manifest(tmp_path / "m") == {"a b.pt": H}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (f"{H}  a\n".encode("utf-16"), "UTF-16"),
        (f"{H}  a\n".encode("utf-16-le"), "line 1: malformed"),
        (b"\n", "empty"),
        (f"{H}  a\n{H[:-1]}  b\n".encode(), "line 2: malformed"),
        (f"{H}  a\n{'0' * 64}  ./a\n".encode(), "line 2: a second, different hash"),
        (f"{H}  /etc/a\n".encode(), "line 1: /etc/a is not a path inside"),
        (f"{H}  a/../../b\n".encode(), "not a path inside"),
        (f"{H}  C:\\a\n".encode(), "not a path inside"),
        pytest.param(b"#" * (32 << 20) + b"\n", "larger than the limit", id="huge"),
    ],
)
def test_a_bad_manifest_is_refused_with_its_cause(tmp_path, data, cause):
    (tmp_path / "SHA256SUMS").write_bytes(data)
    with pytest.raises(AuditError, match=cause):
        read_manifest(tmp_path / "SHA256SUMS")
    cl33("verify", tmp_path).assert_one_line("SHA256SUMS", cause)


@given(st.text("aé *\\\n#(", max_size=8))
def test_any_name_survives_writing_and_reading(tmp_path_factory, tail):
    path = tmp_path_factory.mktemp("m") / "m"
    path.write_text(format_manifest({f"f{tail}": H}), "utf-8")
    assert read_manifest(path) == {f"f{tail}": H}


def test_the_broken_revisions_faults_come_all_at_once_by_kind(tmp_path):
    weights, stale, unlisted = (
        ["a.pt", "b.pt", "c.pt"],
        ["REPRODUCE.md", "model_v2.py"],
        ["LICENSE"],
    )
    for name in [*weights, *stale, *unlisted, "so33.py", ".gitattributes", "ledger.toml"]:
        (tmp_path / name).write_bytes(b"x")
    for litter in (".cache", "__pycache__", ".git"):
        (tmp_path / litter).mkdir()
        (tmp_path / litter / "f").touch()
    listed = {f"release/{name}": H for name in weights} | dict.fromkeys(stale, "0" * 64)
    (tmp_path / "SHA256SUMS").write_text(format_manifest(listed | {"so33.py": H, "gone.py": H}))
    assert [(found.kind, found.name) for found in verify(tmp_path)] == [
        *(("changed", name) for name in stale),
        *(("misplaced", f"release/{name}") for name in weights),
        ("missing", "gone.py"),
        ("unlisted", "LICENSE"),
    ]
    result = cl33("verify", tmp_path)
    assert result.code == 1 and "7 differences" in result.out


@pytest.mark.parametrize(("name", "shown"), [(b"a:b", "a:b"), (b"caf\xe9", r"caf\xe9")])
def test_a_name_that_a_manifest_cannot_hold_is_shown_and_never_written(tmp_path, name, shown):
    (tmp_path / "a").touch()
    rehash(tmp_path)
    (tmp_path / os.fsdecode(name)).touch()
    cl33("manifest", tmp_path).assert_one_line(shown, "rename it")
    assert [(found.kind, found.name) for found in verify(tmp_path)] == [("unlisted", shown)]


@pytest.mark.parametrize("other", ["cafe\u0301", "CAFÉ"])
def test_two_names_that_look_alike_are_one_difference(tmp_path, other):
    (tmp_path / "SHA256SUMS").write_text(format_manifest({"café": H}), "utf-8")
    (tmp_path / other).write_bytes(b"x")
    (found,) = verify(tmp_path)
    assert found.kind == "misplaced" and "Unicode form" in found.cause
    assert ascii(other) in found.cause and "the listed bytes" in found.cause


def test_a_manifest_covers_saved_steps_and_an_unlisted_checkpoints_config(tmp_path):
    (tmp_path / "SHA256SUMS").write_text(format_manifest({"steps/1.pt": H, "config.json": H}))
    (tmp_path / "steps").mkdir()
    for name in ("steps/1.pt", "new.pt", "config.json"):
        (tmp_path / name).write_bytes(b"y")
    config = File.loose(tmp_path / "new.pt").sibling("config.json")
    for file in (File.loose(tmp_path / "steps" / "1.pt"), config):
        with pytest.raises(AuditError, match="does not match its hash"):
            file.verified()


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.mark.parametrize(
    ("name", "damage", "kind", "cure"),
    [
        ("lm.pt", lambda path: path.write_bytes(LFS), "incomplete", "git lfs pull"),
        ("lm.pt", halve, "incomplete", "cut off"),
        ("frozen.npy", halve, "incomplete", "cut off"),
        ("heldout.npz", halve, "incomplete", "cut off"),
        ("lm.pt", flip_a_bit, "changed", "does not match its hash"),
        ("notes.txt", lambda path: path.write_bytes(b"a\r\nb\r\n"), "changed", "autocrlf"),
    ],
)
def test_damage_is_named_with_its_cure(mine, name, damage, kind, cure):
    (mine / "notes.txt").write_bytes(b"a\nb\n")
    rehash(mine)
    assert cl33("verify", mine).code == 0
    damage(mine / name)
    (found,) = verify(mine)
    assert (found.kind, found.name) == (kind, name) and cure in found.cause


def test_the_projects_own_fixtures_match_their_manifest():
    hashes = read_manifest(ROOT / "SHA256SUMS")
    files = [path for path in (ROOT / "fixtures").rglob("*") if path.is_file()]
    found = {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in files}
    assert hashes == {name: hashlib.sha256(data).hexdigest() for name, data in found.items()}
    assert sum(map(len, found.values())) < 40e6


def test_git_never_changes_the_line_endings_of_hashed_files():
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    names = list(read_manifest(ROOT / "SHA256SUMS"))
    lines = subprocess.check_output(["git", "check-attr", "text", *names], cwd=ROOT, text=True)
    assert lines.count("text: unset") == len(names)
