"""Runs that are spread over processes, killed, or made on two devices."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
import torch
from execnet import XSpec

from cl33.audit import workers
from cl33.report.gate import device_agreement
from cl33.report.schema import Row
from tests.support import ROOT, audit, own_claim, run_pytest

# A plugin for the processes under test. It logs each batch of sums, and can die after some.
WATCHER = """
import os, signal
from cl33.measure import backend
from cl33.runtime.passes import RowSums

backend.product_rates = lambda: {"blas": 1.0}  # On a busy machine, timing could choose either.

add, batches = RowSums.add, []

def adding(self, rows, sums):
    add(self, rows, sums)
    with open(os.environ["SUMS_LOG"], "a") as log:
        log.write("".join(f"{self.digest} {row} {os.getpid()}\\n" for row in rows))
    batches.append(rows)
    if len(batches) == int(os.environ.get("DIE_AFTER", 0)):
        os.kill(os.getpid(), signal.SIGKILL)

RowSums.add = adding
"""


def watched(folder, *arguments, **environment):
    """The finished process, and (pass, row, process) for each row that it measured."""
    (folder / "watcher.py").write_text(WATCHER)
    log, path = folder / "sums.log", os.pathsep.join(map(str, (ROOT, folder)))
    log.write_text("")
    done = run_pytest(
        "claims/", "-p", "watcher", *arguments, PYTHONPATH=path, SUMS_LOG=str(log), **environment
    )
    return done, [tuple(line.split()) for line in log.read_text().splitlines()]


def read(path):
    return json.loads(path.read_text("utf-8"))


def assert_same_audit(report, serial):
    for part in ("bundle", "passage", "slices", "bindings", "problems", "left_out"):
        assert report[part] == serial[part]
    for row, truth in zip(report["rows"], serial["rows"], strict=True):
        assert (row["id"], row["verdict"]) == (truth["id"], truth["verdict"])
    figures = [{row["id"]: row["measured"] or 0 for row in one["rows"]} for one in (report, serial)]
    assert figures[0] == pytest.approx(figures[1], rel=1e-5, abs=1e-6)


def test_a_parallel_run_is_the_serial_one_and_makes_no_pass_twice(mine, tmp_path):
    (mine / "conftest.py").write_text("raise SystemExit('a bundle ran its code')")
    selection = ("--studies", "-k", "not unlisted")
    serial, parallel = tmp_path / "1.json", tmp_path / "2.json"
    serial.write_text(json.dumps(audit(mine, *selection).report))
    options = ("--baseline", serial, "--claims-json", parallel, "--resume", tmp_path / "sums")
    done, measured = watched(tmp_path, "--bundle", mine, *selection, "-n", 2, *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert_same_audit(read(parallel), read(serial))
    assert len({entry[:2] for entry in measured}) == len(measured) and not read(parallel)["resumed"]
    assert len({process for *_, process in measured}) == 2


@contextmanager
def socket_worker():
    """execnet's own server, for one connection on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serve = (
            "import socket, sys; from execnet import gateway_base as base\n"
            "from execnet.script import socketserver as server\n"
            "server.execmodel = base.get_execmodel('thread')\n"
            "server.startserver(socket.socket(fileno=int(sys.argv[1])), loop=False)"
        )
        command = [sys.executable, "-c", serve, str(listener.fileno())]
        options = {"pass_fds": [listener.fileno()], "stdout": subprocess.DEVNULL, "cwd": ROOT}
        with subprocess.Popen(command, **options) as process:
            try:
                yield f"--tx=socket=127.0.0.1:{listener.getsockname()[1]}//chdir={ROOT}"
            finally:
                process.kill()


def test_two_socket_workers_give_the_serial_report(tiny, tmp_path):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket_worker()) for _ in range(2)]
        options = (f"--bundle={tiny}", "-m", "core", f"--claims-json={tmp_path / 'r.json'}")
        done = run_pytest("--dist=load", *servers, *options, "-v")
    assert done.returncode == 0, done.stdout + done.stderr
    assert_same_audit(read(tmp_path / "r.json"), audit(tiny, "-m", "core").report)
    assert all(f"[{worker}] [" in done.stdout for worker in ("gw0", "gw1"))
    assert not (ROOT / "_pytest").exists()
    refused = run_pytest("claims/", "--dist=load", *servers)
    assert refused.returncode == 4 and "without claims/" in refused.stderr


def test_no_process_imports_from_the_bundle_in_which_it_starts(mine):
    for name in ("tokenize", "execnet", "pytest", "typer"):
        (mine / f"{name}.py").write_text("open('ran', 'w')")
    command = [sys.executable, "-m", "cl33", "audit", "--bundle=.", "-n1", "-k", "frozen-rows"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=mine, env=environment, capture_output=True, text=True)
    assert "1 passed" in done.stdout and not (mine / "ran").exists()


def test_a_dead_worker_gives_an_error_row(mine, tmp_path):
    path = own_claim(tmp_path, mine, "os._exit(0)", at_least=1)
    options = ("-p", "cl33.audit.plugin", "-n", 1, "--max-worker-restart=0", "--claims-json=r.json")
    done = run_pytest(path, f"--bundle={mine}", *options, cwd=tmp_path)
    (row,) = json.loads((tmp_path / "r.json").read_text())["rows"]
    assert done.returncode != 0 and row["verdict"] == "error"


def test_after_a_kill_the_run_carries_on_and_says_which_rows_it_reused(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("cl33.measure.backend.product_rates", lambda: {"blas": 1.0})
    options = ("-m", "core", "--batch-rows=3")
    resume = f"--resume={tmp_path / 'sums'}"
    killed, kept = watched(tmp_path, f"--bundle={tiny}", *options, resume, DIE_AFTER="4")
    assert killed.returncode == -9 and len(kept) == 12
    whole, resumed = audit(tiny, *options), audit(tiny, *options, resume)
    assert resumed.code == 0 and not whole.report["resumed"]
    assert_same_audit(resumed.report, whole.report)
    # Native, ops-off and the swap test had finished one batch, and one of them a second.
    assert sorted(resumed.report["resumed"].values()) == [[0, 1, 2], [0, 1, 2], [*range(6)]]
    assert "6 of 10 rows come from --resume" in resumed.out


def test_each_machine_shares_out_its_own_cores_and_gpus(monkeypatch):
    specs = [XSpec(one) for one in ("ssh=a@big", "ssh=small", "ssh=-p 22 b@big", "ssh=big")]
    taken, threads = [], []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("cl33.measure.devices.available_device", torch.device)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    for spec in specs:
        monkeypatch.setattr(os, "environ", {})
        worker = SimpleNamespace(
            gateway=SimpleNamespace(spec=spec),
            nodemanager=SimpleNamespace(specs=specs),
            workerinput={},
            option=SimpleNamespace(),
        )
        workers.pytest_configure_node(worker)
        workers.share_out(worker)
        assert not workers.missing_gpu(worker, "cuda")
        threads.append(os.environ["OMP_NUM_THREADS"])
    assert (taken, threads) == ([0, 0, 1, 0], ["4", "12", "4", "4"])


def test_one_row_states_the_agreement_of_two_devices(tiny):
    on_cpu = [Row(**row) for row in audit(tiny, "-m", "core", "--device=cpu").report["rows"]]

    def beside(factor):
        changes = [{"id": row.id.replace("-cpu", "-cuda"), "device": "cuda"} for row in on_cpu]
        twins = [row.model_copy(update=one) for row, one in zip(on_cpu, changes, strict=True)]
        next(row for row in twins if row.id == "native-cuda").measured *= factor
        return device_agreement(on_cpu + twins)

    assert device_agreement(on_cpu) is None
    assert (beside(1.0005).verdict, beside(1.0005).measured) == ("pass", pytest.approx(0.5, 0.1))
    assert beside(1.002).verdict == "fail" and "native-cuda" in beside(1.002).detail
