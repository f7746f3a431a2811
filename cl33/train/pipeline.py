"""`cl33 train`: from a recipe to a folder with a checkpoint, a probe and two slices."""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer

from cl33.bundle.checkpoints import TEMPLATE_KEY
from cl33.bundle.files import write_text
from cl33.bundle.inputs import is_input, overwritten
from cl33.bundle.slices import Slice, read_slice
from cl33.bundle.tree import CONFIG_FILE, STEPS, TOKENIZER_FILE, File
from cl33.cuts import OPS_OFF
from cl33.measure.devices import available_device, use_true_fp32
from cl33.runtime.subject import Subject
from cl33.runtime.vocabulary import chat_template, tokenizer_for
from cl33.text.chat import TEMPLATE
from cl33.text.slice_making import HELDOUT, cut_slices, spread_rows, write_slices
from cl33.text.tokenizer import load_tokenizer, with_tokens
from cl33.train import staging
from cl33.train.corpus import Corpus, recipe_tokenizer, shuffled_rows
from cl33.train.destination import Destination
from cl33.train.lm import Model, reopened, train_lm, write_lm
from cl33.train.probe import probe_text, save_probe, train_probe
from cl33.train.recipe import Recipe
from cl33.train.stages import Stage, plan_stages
from cl33.train.start import open_start
from cl33.train.state import lm_state_file, state_file

TUNING_ROWS = 4  # This many rows are scored from each source.


@dataclass(frozen=True)
class Training:
    """`work` keeps downloads and resumable state, so a killed run resumes when started again."""

    to: Destination
    work: Path
    device: str = "cpu"
    say: Callable[[str], None] = print

    def run(self, recipe: Recipe, recipe_folder: Path) -> None:
        available_device(self.device)
        use_true_fp32()
        start = None
        if recipe.start:
            start, recipe = open_start(recipe_folder / recipe.start, recipe)
        tokenizer = _tokenizer(recipe, recipe_folder, start)
        corpus = Corpus.build(recipe, recipe_folder, self.work / "packages", tokenizer)
        recipe = recipe if start else corpus.fitted(recipe)
        for name, split in corpus.splits.items():
            sizes = f"{len(split.train):,} to train on, {len(split.tuning):,} to tune on"
            self.say(f"{name}: {sizes}, {len(split.held_out):,} held out")
        # Runs that train the same LM share files in the work folder, so they take turns.
        with staging.exclusive(lm_state_file(recipe, corpus, self.work)):
            staged = self._train(recipe, corpus, start)
            earlier, folder = self.to.check(recipe, staged), self.to.folder
            names = [*self.to.names(recipe), *([TOKENIZER_FILE] if tokenizer else [])]
            if lost := [name for name in earlier - set(names) if is_input(folder / name)]:
                raise overwritten(folder / lost[0])
            staging.copy_out(staged, folder, names)
            for name in earlier - set(names):
                (folder / name).unlink()
            shutil.rmtree(staged, ignore_errors=True)

    def _train(self, recipe: Recipe, corpus: Corpus, start: Subject | None) -> Path:
        """Makes all of the bundle's files in a staging folder, and returns that folder."""
        context, (lm_name, probe_name, *_) = recipe.model.context, self.to.names(recipe)
        streams = {name: split.held_out for name, split in corpus.splits.items()}
        frozen, tests = cut_slices(streams, context, recipe.slices.frozen, recipe.slices.heldout)
        test_rows = Slice(HELDOUT, np.concatenate(list(tests.values())).astype(np.int32))
        text = probe_text(corpus.train, test_rows, "the training text", self.say)
        rows = shuffled_rows(text, 0, recipe.probe.rows, min(context, len(text) // 2), recipe.seed)
        saving = f"{self.to.save_every}{self.to.suffix}" if self.to.save_every else ""
        source = start and start.weights.source
        digest = source.sha256 if isinstance(source, File) else ""
        stages = plan_stages(recipe, corpus, self.work, saving, digest)
        variant = stages[-1].state.name + hashlib.sha256(rows.numpy().tobytes()).hexdigest()
        probe_state = state_file("probe", recipe, corpus, self.work, variant)
        staged = staging.folder_of(probe_state)
        self.to.check(recipe, staged)
        write_slices(staged, frozen, tests)

        subject = self._train_lm(recipe, corpus, start, stages, staged / lm_name)
        probe, seconds = train_probe(subject, rows, recipe.probe, recipe.seed, probe_state)
        heldout = read_slice(staged / HELDOUT, HELDOUT)
        save_probe(staged / probe_name, probe, recipe.probe.steps, rows, subject, heldout)
        self.say(f"probe: {rows.numel():,} records, {seconds / 60:.1f} min")
        subject.weights.unload()  # Windows cannot remove a file that is still mapped.
        return staged

    def _train_lm(
        self, recipe: Recipe, corpus: Corpus, start: Subject | None, stages: list[Stage], path: Path
    ) -> Subject:
        weights = start.weights.modules.state_dict() if start else None
        template, steps = start and chat_template(start.weights), self.to.step_names(recipe)
        tokens = [count for stage in stages for count in stage.tokens]
        done, device = 0, torch.device(self.device)

        def write(path: Path, model: Model, step: int) -> None:
            chat = {TEMPLATE_KEY: template} if template else {}
            write_lm(path, model, recipe, corpus, step, tokens=sum(tokens[:step]), **chat)

        def keep(folder: Path, before: int, model: Model, step: int) -> None:
            if name := steps.get(before + step):
                (folder / STEPS).mkdir(parents=True, exist_ok=True)
                write(folder / name, model, before + step)

        for stage in stages:
            # Checkpoints on the way stay beside the state, as a resumed run cannot remake them.
            kept, template = stage.state.with_suffix(""), TEMPLATE if stage.batches else template
            after_step = partial(keep, kept, done)
            model, seconds = train_lm(
                stage.recipe, corpus, device, stage.state, after_step, weights, stage.batches
            )
            weights, before, done = model.state_dict(), done, done + len(stage.tokens)
            staging.copy_out(kept, path.parent, [steps[at] for at in steps if before < at <= done])
            write(path, model, done)
            subject = reopened(path, corpus, self.device)
            checkpoint = subject.weights.checkpoint
            if self.to.safetensors:
                config = json.dumps(checkpoint.config, indent=1) + "\n"
                write_text(path.with_name(CONFIG_FILE), config)
            sizes = f"{checkpoint.parameters:,} parameters, {sum(stage.tokens):,} tokens"
            self.say(f"{'chat' if stage.batches else 'LM'}: {sizes}, {seconds / 60:.1f} min")
            self.say(_tuning_figures(subject, recipe, corpus))
            subject.weights.unload()  # Windows cannot replace a file that is still mapped.
        return subject


def _tokenizer(recipe: Recipe, recipe_folder: Path, start: Subject | None) -> Tokenizer | None:
    """Returns the tokenizer to save beside the model, or None if it is GPT-2's."""
    own = start.tokenizer if start else recipe_tokenizer(recipe, recipe_folder)
    whole = tokenizer_for(start.passes, assume=True) if start else own
    if recipe.added_tokens:
        return with_tokens(whole or load_tokenizer(), recipe.added_tokens)
    return own


def _tuning_figures(subject: Subject, recipe: Recipe, corpus: Corpus) -> str:
    """Scores the validation split. Choose a recipe by it, so that the test rows stay unseen."""
    length = recipe.model.context + 1
    splits = corpus.text_splits or corpus.splits.values()
    rows = [spread_rows(split.tuning, TUNING_ROWS, length) for split in splits]
    ids = np.concatenate(rows).astype(np.int32)
    if not len(ids):
        return "the tuning split is too short to score"
    tuning = subject.on(Slice("the tuning split", ids))
    ratio, perplexity = tuning.ratio(OPS_OFF), tuning.score().perplexity
    return f"native perplexity on the tuning split: {perplexity:.2f}; ops-off: {ratio:.1f}× that"
