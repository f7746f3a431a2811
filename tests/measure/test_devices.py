"""Device placement. No kernel of a GPU runs here."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

from cl33.api import open_bundle
from cl33.bundle.slices import Slice
from cl33.errors import AuditError
from cl33.measure import devices
from cl33.models import weights
from cl33.models.designs import OperatorLM
from tests.elsewhere import second_device
from tests.support import audit

FIRST_CALLS = """
import os, torch
from cl33.measure.devices import use_true_fp32
torch.set_num_threads(1)
angles, square = 100 * torch.rand(4096), torch.rand(256, 256)
use_true_fp32()
for _ in range(100):
    if not os.fork():
        torch.set_num_threads(2)
        square @ square + square
        os._exit(not torch.equal(angles.cos(), angles.cos()))
    assert not os.wait()[1]
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_process_computes_its_first_cosines_as_it_does_the_next():
    """Left to itself, torch fails this in a few processes of a hundred on an Intel CPU."""
    assert subprocess.run([sys.executable, "-c", FIRST_CALLS], check=False).returncode == 0


def test_the_second_device_is_as_strict_as_a_gpu():
    with second_device() as device:
        far = torch.arange(3.0).to(device)
        assert (far + 1).cpu().tolist() == [1, 2, 3] and far.device == device
        with pytest.raises(RuntimeError, match="two devices"):
            far + torch.ones(3)
        with pytest.raises((RuntimeError, TypeError)):
            far.numpy()


@pytest.mark.parametrize("folder", ["tiny", "foreign"])
def test_every_row_is_measured_on_a_second_device(folder, request, monkeypatch):
    options = (request.getfixturevalue(folder), "--trust-code", "--device=cpu")
    truth = audit(*options)
    with second_device() as device:
        monkeypatch.setattr(weights, "available_device", lambda _: device)
        found = audit(*options)
    assert not {found.rows[key]["detail"] for key in found.having("error")}
    assert len(found.having("pass")) > 20
    for verdict in ("pass", "reported"):
        assert found.having(verdict) == truth.having(verdict)


def test_a_failure_on_a_second_device_is_measured_again_on_the_cpu(tiny, monkeypatch):
    forward, available = OperatorLM.forward, weights.available_device

    def leaky_elsewhere(lm, ids, edit=None):
        later = ids.roll(-1, 1)[..., None] * torch.arange(67, device=ids.device)
        return forward(lm, ids, edit) + later * (ids.device.type != "cpu")

    monkeypatch.setattr(OperatorLM, "forward", leaky_elsewhere)
    with second_device() as device:
        monkeypatch.setattr(
            weights, "available_device", lambda name: device if name == "cuda" else available(name)
        )
        subject = open_bundle(tiny).subject(slice="frozen", device="cuda")
        subject = subject.on(Slice("a corner", subject.slice.ids[:1, :5]))
        gaps = [subject.bypass(), subject.future_leak()]
    assert all(gap <= 1e-4 and "again on the CPU" in gap.caution for gap in gaps)


def test_a_gpus_batch_follows_its_free_memory(monkeypatch):
    def rows(free):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 80 << 30))
        return devices.batch_rows(torch.device("cuda"), 1024)

    assert [rows(1 << 20), rows(4 << 30), rows(70 << 30)] == [1, 4, 32]


def pretend_gpu(monkeypatch, usable=True, capability=(7, 0), built=("sm_70",)):
    def is_available():
        if not usable:
            warnings.warn("CUDA initialization: The NVIDIA driver is too old", stacklevel=1)
        return usable

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(built))


@pytest.mark.parametrize(
    ("gpu", "cause"),
    [
        ({"usable": False}, "driver is too old"),
        ({"built": ["sm_75", "sm_80", "compute_120"]}, "no kernels for the Tesla V100 (sm_70)"),
        ({"built": ["sm_60", "sm_100"]}, "no kernels"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_one_line_with_the_cure(tiny, monkeypatch, gpu, cause):
    pretend_gpu(monkeypatch, **gpu)
    audit(tiny, "--device=cuda").assert_one_line(cause, "docs/install.md")
    result = audit(tiny, "-k", "test_ops_off_raises", "-rs")
    assert result.code == 0 and list(result.rows) == ["floor"] and "1 skipped" in result.out


@pytest.mark.parametrize(
    ("capability", "built"),
    [((8, 9), ["sm_86"]), ((12, 0), ["sm_90a", "compute_90"]), ((9, 4), ["gfx942"])],
)
def test_a_gpu_runs_the_kernels_of_an_earlier_one(monkeypatch, capability, built):
    pretend_gpu(monkeypatch, capability=capability, built=built)
    assert devices.available_device("cuda") == torch.device("cuda")
    with pytest.raises(AuditError, match="finds 1 CUDA GPU"):
        devices.available_device("cuda:1")


def test_both_sets_of_precision_flags_are_recorded_and_reset():
    devices.use_true_fp32()
    torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "tf32"
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    found = devices.precision()["reduced_fp32_precision"]
    devices.use_true_fp32()
    assert found == "cuda.matmul=tf32, cudnn.conv=tf32, mkldnn.matmul=bf16"
    assert set(devices.precision().values()) == {"float32", "highest", "off"}
