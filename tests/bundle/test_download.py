"""`--bundle published`, with a stand-in's hashes as the pins and a server of our own as the Hub."""

import errno
import hashlib
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import tomlkit
import torch
from huggingface_hub import constants, file_download
from pyarrow import parquet

from cl33 import paths
from cl33.api import AuditError
from cl33.bundle.ledger import Dataset
from cl33.text.windows import wikitext_slice
from tests import families
from tests.bundle.hub import Hub
from tests.support import CHAT, PROSE, audit, cl33, flip_a_bit, rehash


def pin(data):
    return {"sha256": hashlib.sha256(data).hexdigest(), "bytes": len(data)}


@pytest.fixture
def server(tmp_path, monkeypatch):
    hub = Hub()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # the client's pauses between tries
    yield hub
    hub.shutdown()
    hub.server_close()


@pytest.fixture
def hub(server, foreign, tmp_path, monkeypatch):
    ledger = tomlkit.parse((foreign / "ledger.toml").read_text("utf-8")).unwrap()
    (foreign / "ledger.toml").unlink()
    server.files = {path.name: path.read_bytes() for path in foreign.iterdir()}
    pins = {name: pin(data) for name, data in server.files.items()}
    manifest = pins.pop("SHA256SUMS")
    ledger["release"] = {
        "repository": "a/b",
        "revision": "1" * 40,
        "manifest": manifest,
        "files": pins,
    }
    (tmp_path / "pins.toml").write_text(tomlkit.dumps(ledger), "utf-8")
    monkeypatch.setattr(paths, "PUBLISHED_LEDGER", tmp_path / "pins.toml")
    return server


def test_a_bin_model_is_only_read_and_loads_again_while_the_hub_is_down(server, tmp_path):
    folder = Path(families.save(tmp_path / "m", network := families.llama(), "gpt2"))
    (folder / "model.safetensors").unlink()
    torch.save(network.state_dict(), folder / "pytorch_model.bin")
    server.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    (tmp_path / "t.txt").write_text(families.PROSE, "utf-8")

    def score(model):
        return cl33("perplexity", "--model", model, "--text-file", tmp_path / "t.txt", "--json")

    right = score(folder).json["ppl"]
    assert score("a/b").json["ppl"] == right
    assert not [path for path in server.asked if "commits" in path or "discussions" in path]
    server.status = 503
    assert score("a/b").json["ppl"] == right
    server.status, server.files["adapter_config.json"] = 200, b"{}"
    score("a/tuned").assert_one_line("a/tuned", "adapter")
    server.shutdown()
    server.server_close()
    assert score("a/b").json["ppl"] == right


def test_core_fetches_only_what_it_needs_and_pinned_code_needs_no_flag(hub):
    result = audit("published", "-m", "core")
    assert result.code == 0 and {"swap", "total-top1"} <= result.having("pass")
    assert result.rows["floor"]["measured"] > 3
    assert CHAT in hub.downloaded and PROSE not in hub.downloaded
    bundle = result.report["bundle"]
    assert bundle["is_published_release"] and bundle["unchecked"] == [PROSE]
    assert f"files not checked: {PROSE}" in result.out


def test_wrong_bytes_in_the_cache_fail_on_the_next_run_until_fetched_again(hub, tmp_path):
    assert cl33("fetch").code == 0
    flip_a_bit(next((tmp_path / "cache").rglob(CHAT)))
    result = audit("published", "-m", "core")
    assert result.having("fail") == {f"file-{CHAT}"} and "floor" in result.having("error")
    assert not result.report["bundle"]["is_published_release"] and "--force" in result.out
    assert (cl33("fetch").code, cl33("fetch", "--force").code) == (1, 0)


def fill_the_disk(hub, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(file_download, "http_get", full)


def close_the_port(hub, _):
    hub.shutdown()
    hub.server_close()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda hub, _: setattr(hub, "status", 403), "refused access (403)"),
        (lambda hub, _: setattr(hub, "status", 404), "(404)"),
        (lambda hub, _: setattr(hub, "cut_off", CHAT), "cut off"),
        (lambda _, patch: patch.setattr(constants, "HF_HUB_OFFLINE", True), "HF_HUB_OFFLINE"),
        (lambda hub, _: hub.files.update({CHAT: b"version https://git-lfs.x\n"}), "LFS pointer"),
        (fill_the_disk, "disk is full"),
        (close_the_port, "cannot be reached"),
    ],
)
def test_a_failed_download_is_an_error_never_a_verdict(hub, monkeypatch, fault, cause):
    fault(hub, monkeypatch)
    result = audit("published", "-m", "core")
    assert result.code != 0 and not result.having("fail")
    assert {f"file-{CHAT}", "floor", "total-top1"} <= result.having("error")
    assert result.out.count(cause) == 1 and "Traceback" not in result.out
    fetched = cl33("fetch")
    assert fetched.code == 1 and cause in fetched.out + fetched.err


def test_a_copy_is_the_release_only_while_its_bytes_are(hub, tmp_path):
    copy = tmp_path / "published"
    assert cl33("fetch", copy).code == 0 and not (copy / CHAT).is_symlink()
    hub.status = 403
    bundle = audit(copy, "-m", "core").report["bundle"]
    assert bundle["is_published_release"] and bundle["name"] == "folder-published"
    (copy / "model_v2.py").write_text((copy / "model_v2.py").read_text() + "# changed\n")
    rehash(copy)
    result = audit(copy, "-m", "core")
    assert result.report["bundle"]["differences_from_pins"] == ["model_v2.py: other bytes"]
    assert not result.report["bundle"]["is_published_release"]
    assert "--trust-code" in result.rows["floor"]["detail"]
    assert "exists; it has other bytes" in cl33("fetch", copy).err


def test_another_revision_is_judged_by_its_own_manifest(hub):
    hub.files["model_v2.py"] += b"# changed\n"
    result = cl33("fetch", "--revision", "2" * 40)
    assert result.code == 1 and "changed: model_v2.py" in result.out
    assert "differs from our pins in 1 file: model_v2.py" in result.out


def test_wikitext_is_the_same_from_the_hub_and_from_a_raw_file(tokenizer, server, tmp_path):
    rows = ["", " = Title = \n", "", " Some made-up text , twice over . \n", ""]
    ids = tokenizer.encode("\n\n".join(rows)).ids
    digest = hashlib.sha256(np.array(ids, "<i4").tobytes()).hexdigest()
    dataset = Dataset(
        repository="a/b",
        revision="1" * 40,
        file="t.parquet",
        tokens=len(ids),
        sha256=digest,
        window=8,
    )
    parquet.write_table(pyarrow.table({"text": rows}), copy := tmp_path / "t [1].parquet")
    server.files["t.parquet"] = copy.read_bytes()
    assert wikitext_slice(dataset, copy).sha256 == wikitext_slice(dataset).sha256
    copy.write_bytes(copy.read_bytes()[:-9])
    with pytest.raises(AuditError, match="cut off"):
        wikitext_slice(dataset, copy)
    raw = tmp_path / "wiki.test.raw"
    raw.write_text("".join(row or " \n" for row in rows), "utf-8-sig", newline="\r\n")
    assert wikitext_slice(dataset).ids[0].tolist() == ids[:9]
    assert wikitext_slice(dataset, raw).sha256 == wikitext_slice(dataset).sha256
    raw.write_text("another text")
    with pytest.raises(AuditError, match="not WikiText-103"):
        wikitext_slice(dataset, raw)
