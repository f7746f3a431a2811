"""Plans a recipe's stages: what each trains on, and the state file from which it resumes."""

import hashlib
import random
import sys
from dataclasses import dataclass
from pathlib import Path

from cl33.errors import AuditError
from cl33.text.chat import Encoded
from cl33.text.tokenizer import id_count, load_tokenizer
from cl33.train.conversations import made_conversations
from cl33.train.corpus import Corpus
from cl33.train.recipe import ChatTraining, Recipe
from cl33.train.state import lm_state_file

# The conversations of this many steps are sorted by length, which saves most of the padding.
SORTED_TOGETHER = 12


@dataclass(frozen=True)
class Stage:
    recipe: Recipe  # Its `lm` is this stage's schedule, and its model has this stage's vocabulary.
    batches: list[list[Encoded]]  # Each step's conversations. A stage on text alone has none.
    tokens: list[int]  # How many each step reads.
    state: Path


def plan_stages(
    recipe: Recipe, corpus: Corpus, work: Path, saving: str = "", earlier: str = ""
) -> list[Stage]:
    """`earlier` identifies the weights that the first stage starts from, if they are not random."""
    schedules = [recipe.lm, *recipe.chat]
    if corpus.conversations and not recipe.chat:
        schedules = [ChatTraining(**recipe.lm.model_dump())]
    elif not len(corpus.text):
        raise AuditError("[lm] needs a source of text; for conversations alone, drop [[chat]]")
    stages, size = [], max(recipe.model.vocab_size, corpus.vocab_size)
    # Each stage has its own seed, so that it does not read the text in the order of the last.
    for seed, schedule in enumerate(schedules, recipe.seed + bool(earlier)):
        batches = []
        tokens = [one.rows * one.context * bool(len(corpus.text)) for one in schedule.each_step]
        if isinstance(schedule, ChatTraining):
            size = max(size, id_count(corpus.chat.tokenizer))
            batches = _batches(schedule, recipe, corpus, seed)
            earlier += hashlib.sha256(repr(batches).encode()).hexdigest()
            for step, batch in enumerate(batches):
                tokens[step] += sum(len(one.persona) + len(one.ids) - 1 for one in batch)
        model = recipe.model.model_copy(update={"vocab_size": size})
        own = recipe.model_copy(update={"seed": seed, "model": model, "lm": schedule})
        state = lm_state_file(own, corpus, work, saving + earlier)
        stages.append(Stage(own, batches, tokens, state))
        earlier = state.name
    return stages


def _batches(
    schedule: ChatTraining, recipe: Recipe, corpus: Corpus, seed: int
) -> list[list[Encoded]]:
    """Takes the conversations that the stage makes, or else those of the sources, by epochs."""
    size, context = schedule.conversations, recipe.model.context
    count, found = size * schedule.steps, corpus.conversations
    if schedule.dictionary:
        words, tokenizer = corpus.splits[schedule.dictionary].train, corpus.tokenizer
        found = corpus.chat.encode(
            made_conversations(
                count, schedule.personas, words, corpus.text, tokenizer or load_tokenizer(), seed
            )
        )
    cut = (Encoded(*(part[: context + 1] for part in one)) for one in found)
    usable = [one for one in cut if any(one.is_answer) and len(one.persona) <= context]
    lack = f"no answer within the context of {context:,} tokens, or a longer persona"
    if not usable:
        cause = f"every conversation has {lack}" if found else "no source has conversations"
        raise AuditError(f"chat: {cause}")
    if len(usable) < len(found):
        print(f"left out {len(found) - len(usable):,} (conversations with {lack})", file=sys.stderr)
    if recipe.design == "plain" and any(one.persona for one in usable):
        raise AuditError("a plain transformer has no readout that could see a pinned persona")
    draw, epochs = random.Random(seed), range(-(-count // len(usable)))
    order = [one for _ in epochs for one in draw.sample(usable, len(usable))]
    batches = []
    for first in range(0, count, size * SORTED_TOGETHER):
        some = order[first : min(count, first + size * SORTED_TOGETHER)]
        some.sort(key=lambda one: (len(one.persona) // 6, len(one.ids)))
        starts = draw.sample(range(0, len(some), size), len(some) // size)
        batches += [some[start : start + size] for start in starts]
    return batches
