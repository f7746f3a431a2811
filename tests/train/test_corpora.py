"""A corpus gives the same documents in any format, and a run the same weights."""

import bz2
import csv
import gzip
import json
import lzma

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from cl33.api import AuditError, open_bundle
from cl33.text.documents import read_documents
from cl33.train.recipe import read_recipe
from cl33.train.sources import documents
from tests import families
from tests.support import audit, cl33
from tests.test_research_page import RECIPE

TEXTS = ["NA", 'She said, "café"\nand left.', "null", "  1920 ሰ  ", "long " * 40_000]


def as_csv(path, delimiter=","):
    """As Excel saves it: with a byte order mark, and CRLF also inside a cell."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        rows = [("Body ", "id"), *((text.replace("\n", "\r\n"), 1) for text in [*TEXTS, ""])]
        csv.writer(file, delimiter=delimiter).writerows(rows)


def as_jsonl(path):
    rows = [
        {"body": text, "id": odd}
        for text, odd in zip([*TEXTS, None], [1, "a", None, 2.5, {}, []], strict=True)
    ]
    path.write_text("".join(f"{json.dumps(row)}\n\n" for row in rows), "utf-8-sig", newline="\r\n")


def as_markdown(path):
    for number, text in enumerate(TEXTS):
        path.with_stem(str(number)).write_text(text, "utf-8")


def compressed(write, compress):
    def both(path):
        write(path)
        path.write_bytes(compress(path.read_bytes()))

    return both


WRITERS = {
    "csv": as_csv,
    "CSV": lambda path: as_csv(path, ";"),
    "tsv": lambda path: as_csv(path, "\t"),
    "jsonl": as_jsonl,
    "json": lambda path: path.write_text(json.dumps([{"body": text} for text in TEXTS], indent=1)),
    "jsonl.gz": compressed(as_jsonl, gzip.compress),
    "jsonl.zst": compressed(as_jsonl, lambda data: pyarrow.compress(data, "zstd", asbytes=True)),
    "csv.bz2": compressed(as_csv, bz2.compress),
    "csv.xz": compressed(as_csv, lzma.compress),
    "parquet": lambda path: parquet.write_table(pyarrow.table({"body": TEXTS}), path),
    "md": as_markdown,
}


def read(path, column="body"):
    return documents(read_recipe(path, column=column).sources[0], path.parent, path.parent)


@pytest.mark.parametrize("suffix", WRITERS)
def test_each_format_gives_the_same_documents(suffix, tmp_path, capsys):
    (folder := tmp_path / "my [data]").mkdir()
    (folder / "README.md").write_text("About this corpus.")
    WRITERS[suffix](path := folder / f"part*.{suffix}")
    assert read(folder) == TEXTS and "'README.md'" in capsys.readouterr().err
    assert suffix == "md" or read(path) == TEXTS


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.csv", b"id,words\n1,x\n", "only 'id', 'words'; name one with --text-column"),
        ("a.csv", b"id,body\n1,Yes, she said\n", "line 2: it has 3 cells, and the header 2"),
        ("a.csv", b'id,body\n1,"Say \\"no\\" now"\n', 'line 2: .* write " as ""'),
        ("a.csv", b'body\n"never closed\nnext\n', "line 2: unexpected end"),
        ("a.csv", b"body,body\nx,y\n", "2 columns named 'body'"),
        ("a.csv", b"\nMy export\nid,words\n1,x\n", "line 2, read as the header"),
        ("a.jsonl", b'{"words": "x"}\n', "only 'words'"),
        ("a.jsonl", b'{"body": "\\ud83d"}\n', "line 1 holds half of a surrogate"),
        ("a.json", b'[\n{"body": "x"}\n{"body": "y"}]', "line 3 is not JSON"),
        ("a.txt.gz", gzip.compress(b"words" * 9, mtime=0)[:-9], "ended before"),
        ("a.csv", b"id,body\n1,No\n2,Yes, she said\n", "line 3"),
        ("a.csv", "body\ncafé\n".encode("cp1252"), "not UTF-8 text at line 2"),
        ("a.jsonl", b'{"body": "x"}\n{"body": "cut o', "line 2 is not JSON"),
        ("a.jsonl", b'{"body": ["x"]}\n', "which is not text"),
        ("a.parquet", b"PAR1 and no more", "cut off"),
    ],
)
def test_a_bad_table_is_named_with_its_cause(name, contents, cause, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(AuditError, match=f"{name}.*{cause}"):
        read(tmp_path / name)


def test_a_number_is_read_as_it_is_written_and_changes_no_other_row(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "a\\nb"}\n{"text": 1.50}\n{"text": NaN}')
    assert read_documents(path) == ["a\nb", "1.50"]


def test_the_limit_counts_the_text_alone_and_stops_the_reading(tmp_path):
    rows = json.dumps({"text": "é" * 10, "other": "x" * 999}) + "\n"
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(f"{rows * 5}broken".encode()))
    parquet.write_table(pyarrow.table({"text": ["é" * 10] * 5}), table := tmp_path / "a.parquet")
    assert len(read_documents(table, limit=100)) == 5
    for file in (path, table):
        with pytest.raises(AuditError, match="larger than the limit of 99 bytes"):
            read_documents(file, limit=99)


def test_a_hub_name_is_asked_of_datasets_and_a_mistyped_path_is_not(tmp_path, monkeypatch):
    def load(*arguments, **options):
        assert (arguments, options) == (("org/name", None), {"split": "train", "revision": "v1"})
        return datasets.Dataset.from_dict({"body": TEXTS})

    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.chdir(tmp_path)
    assert read(type(tmp_path)("org/name@v1")) == TEXTS
    (tmp_path / "data").mkdir()
    cl33("train", "data/txet", "out").assert_one_line("txet", "No such file")


@pytest.mark.parametrize("design", ["whole", "plain"])
def test_safetensors_hold_the_same_run_and_replace_leaves_nothing_of_the_last(design, tmp_path):
    lines = (json.dumps({"text": f"{n} {families.PROSE[n:] * 3}"}) for n in range(40))
    (tmp_path / "c.jsonl").write_text("\n".join(lines))
    (tmp_path / "r.toml").write_text(f'tokenizer = "t.json"\ndesign = "{design}"\n{RECIPE}')
    families.tokenizer_of("wordpiece").save(str(tmp_path / "t.json"))
    out, work = tmp_path / "out", ("--work", tmp_path / "work")
    train = ("train", tmp_path / "c.jsonl", out, "--recipe", tmp_path / "r.toml", *work)
    found = []
    for options in (("--save-every", 5), ("--safetensors", "--replace")):
        (out / "ledger.toml").unlink(missing_ok=True)
        assert cl33(*train, *options).code == 0 and cl33("freeze", out).code == 0
        subjects = [open_bundle(out).subject(slice=name) for name in ("frozen", "heldout")]
        found.append((subjects[0].score().perplexity, subjects[1].decode().ce_bits))
    assert found[0] == found[1] and not list(out.rglob("*.pt"))
    assert audit(out, "-k", "card-text or unseen").code == 0
    assert json.loads((out / "config.json").read_text())["context"] == 16
