"""Device placement. No kernel of a GPU runs here."""

import pytest
import torch

from cl33.measure import devices
from cl33.runtime import weights
from tests.elsewhere import second_device
from tests.support import audit


def test_the_second_device_is_as_strict_as_a_gpu():
    with second_device() as device:
        far = torch.arange(3.0).to(device)
        assert (far + 1).cpu().tolist() == [1, 2, 3] and far.device == device
        with pytest.raises(RuntimeError, match="two devices"):
            far + torch.ones(3)
        with pytest.raises((RuntimeError, TypeError)):
            far.numpy()


@pytest.mark.parametrize("bundle", ["tiny", "foreign"])
def test_every_row_is_measured_on_a_second_device(bundle, request, monkeypatch):
    options = (request.getfixturevalue(bundle), "--trust-code", "--device=cpu")
    truth = audit(*options)
    with second_device() as device:
        monkeypatch.setattr(weights, "available_device", lambda _: device)
        found = audit(*options)
    assert not {found.rows[key]["detail"] for key in found.having("error")}
    assert len(found.having("pass")) > 20
    for verdict in ("pass", "reported"):
        assert found.having(verdict) == truth.having(verdict)


def test_a_gpus_batch_follows_its_free_memory(monkeypatch):
    def rows(free):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 80 << 30))
        return devices.batch_rows(torch.device("cuda"), 1024)

    assert [rows(1 << 20), rows(4 << 30), rows(70 << 30)] == [1, 4, 32]
