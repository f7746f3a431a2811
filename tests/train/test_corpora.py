"""A corpus gives the same documents in any format, and a run the same weights."""

import csv
import json

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from cl33.api import AuditError, open_bundle
from cl33.train.recipe import read_recipe
from cl33.train.sources import documents
from tests import families
from tests.support import audit, cl33
from tests.test_research_page import RECIPE

TEXTS = ["NA", 'She said, "café"\nand left.', "null", "  1920 ሰ  "]


def as_csv(path, delimiter=","):
    """As Excel saves it: with a byte order mark, and CRLF also inside a cell."""
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        rows = [("Body ", "id"), *((text.replace("\n", "\r\n"), 1) for text in [*TEXTS, ""])]
        csv.writer(file, delimiter=delimiter).writerows(rows)


def as_jsonl(path):
    rows = [
        {"body": text, "id": [1, "a", None, 2.5, {}][n]} for n, text in enumerate([*TEXTS, None])
    ]
    path.write_text("".join(f"{json.dumps(row)}\n\n" for row in rows), "utf-8-sig", newline="\r\n")


def as_markdown(path):
    for number, text in enumerate(TEXTS):
        path.with_stem(str(number)).write_text(text, "utf-8")


WRITERS = {
    "csv": as_csv,
    "CSV": lambda path: as_csv(path, ";"),
    "tsv": lambda path: as_csv(path, "\t"),
    "jsonl": as_jsonl,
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
        ("a.csv", b"id,body\n1,Yes, she said\n", "does not match"),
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
