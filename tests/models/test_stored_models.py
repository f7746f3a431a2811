import pytest
import torch

from cl33.api import AuditError
from cl33.bundle.checkpoints import save_checkpoint
from cl33.bundle.tree import File
from cl33.models import designs
from cl33.runtime.subject import Subject
from tests.support import TINY, checkpoint_of, markov_rows, rehash

IDS = torch.from_numpy(markov_rows(2, 12, 0))
NEW_SETTINGS = {"boost_scale": 0.005, "rotation_scale": 0.1, "attention": "record"}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("design", designs.BUILDERS)
def test_every_design_opens_as_it_was_saved(design, tied, tmp_path):
    config = TINY.model_copy(update=NEW_SETTINGS | {"tied": tied})
    model = designs.build(design, config).eval()
    for parameter in model.parameters():
        parameter.data = parameter.data.half().float()
    save_checkpoint(tmp_path / "lm.pt", model, config, 0)
    opened = Subject.open(File.loose(tmp_path / "lm.pt"))
    torch.testing.assert_close(opened.model.forward(IDS), model(IDS))
    assert opened.checkpoint.parameters == designs.count_parameters(model)


@pytest.mark.parametrize(
    ("file", "key", "value", "cause"),
    [
        ("lm.pt", "layers", 10**6, "1,000,000 layers, and there are 1"),
        ("lm.pt", "vocab_size", 10**11, r"should be \[100000000000, 16\], and is \[67, 16\]"),
        ("lm.pt", "blocks", 10**10, "should be"),
        ("lm.pt", "mlp_width", 10**18, "no tensor can have"),
        ("lm.pt", "tower_width", 10**400, "no tensor can have"),
        ("lm.pt", "attention", "record", "readout.tower.0.weight should be"),
        ("probe.pt", "hidden", 10**11, "should be"),
        ("probe.pt", "rank", 10**30, "no tensor can have"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_config_that_misfits_its_tensors_is_refused_unbuilt(mine, file, key, value, cause):
    with checkpoint_of(mine / file) as saved:
        saved["config"][key] = value
    rehash(mine)
    subject = Subject.open(File.loose(mine / "lm.pt"), File.loose(mine / "probe.pt"))
    with pytest.raises(AuditError, match=f"{file}: its config does not fit.*{cause}"):
        subject.probe  # noqa: B018
