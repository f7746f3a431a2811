"""The folder that a training writes: its files' names, and what may be replaced there."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cl33.bundle.inputs import guarded_run
from cl33.bundle.tree import CONFIG_FILE, STEPS, TOKENIZER_CONFIG, TOKENIZER_FILE
from cl33.errors import AuditError
from cl33.text.slice_making import FROZEN, HELDOUT
from cl33.train import staging
from cl33.train.recipe import Recipe

CHECKPOINT, PROBE = "lm.pt", "probe.pt"
FILES = (CHECKPOINT, PROBE, FROZEN, HELDOUT)
SAFE_FILES = ("model.safetensors", "probe.safetensors", FROZEN, HELDOUT, CONFIG_FILE)
STEP_FILE = re.compile(r"step-\d{6,}\.(pt|safetensors)")


@dataclass(frozen=True)
class Destination:
    folder: Path
    replace: bool = False
    save_every: int | None = None
    safetensors: bool = False

    def names(self, recipe: Recipe) -> list[str]:
        """Returns this run's files but the tokenizer. The LM comes first and the probe second."""
        return [*(SAFE_FILES if self.safetensors else FILES), *self.step_names(recipe).values()]

    def step_names(self, recipe: Recipe) -> dict[int, str]:
        steps = range(self.save_every, recipe.steps, self.save_every) if self.save_every else ()
        return {step: f"{STEPS}/step-{step:06}{self.suffix}" for step in steps}

    @property
    def suffix(self) -> str:
        return ".safetensors" if self.safetensors else ".pt"

    def check(self, recipe: Recipe, *staged: Path, start: Path | None = None) -> set[str]:
        """Refuses to lose a file, and returns the files that an earlier training wrote."""
        earlier = self._files_of_earlier_training()
        if start and start.resolve() in ((self.folder / name).resolve() for name in earlier):
            raise AuditError(f"{start}: would be overwritten; name another folder to train into")
        # These would be read as part of the new bundle, even if this run does not write them.
        in_the_way = {*self.names(recipe), *FILES, TOKENIZER_FILE, TOKENIZER_CONFIG} - earlier
        if not self.replace:
            ordered = sorted(earlier, key=lambda name: (name != CHECKPOINT, name))
            cure = "pass --replace to train over it"
            staging.refuse_to_overwrite(self.folder, ordered, staged, cure)
        cure = "no earlier training wrote it, so move it away or name another folder"
        staging.refuse_to_overwrite(self.folder, sorted(in_the_way), staged, cure)
        return earlier

    def _files_of_earlier_training(self) -> set[str]:
        """Recognises our checkpoints by their names and contents, and the other files by the LM."""
        folder, found = self.folder, set()
        steps = (path.name for path in folder.glob(f"{STEPS}/*") if STEP_FILE.fullmatch(path.name))
        names = (*FILES[:2], *SAFE_FILES[:2], *(f"{STEPS}/{step}" for step in steps))
        for name in (name for name in names if (folder / name).exists()):
            from cl33.bundle.checkpoints import ARCHITECTURE, read_checkpoint  # It imports torch.

            with suppress(OSError, AuditError), guarded_run():  # This look makes no input of it.
                checkpoint = read_checkpoint(folder / name, name)
                if ARCHITECTURE not in checkpoint.config:
                    continue
                found.add(name)
                for files in (files for files in (FILES, SAFE_FILES) if name == files[0]):
                    found.update(files[2:])
                    found.update([TOKENIZER_FILE] if "tokenizer" in checkpoint.metadata else [])
        return {name for name in found if (folder / name).exists()}
