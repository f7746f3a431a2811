"""Makes any subject, ours or foreign, a model of lm-evaluation-harness. See docs/harness.md."""

import logging
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerFast

from cl33.bundle.tokenizer import SEPARATORS, pretrained_tokenizer, separator, start_token
from cl33.errors import AuditError, Unsupported
from cl33.measure.devices import use_true_fp32
from cl33.measure.generation import generate
from cl33.measure.tiles import columns, scan_vocabulary
from cl33.models.plain import PlainLM
from cl33.runtime.subject import Subject
from cl33.runtime.vocabulary import chat_template, tokenizer_for

try:
    from lm_eval.api.model import TemplateLM
    from lm_eval.models import utils as rules
    from lm_eval.models.utils_hf import stop_sequences_criteria
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ImportError as error:
    raise Unsupported('it needs lm-eval: in a clone of cl33, pip install ".[harness]"') from error

Pair = tuple[list[int], list[int]]  # a context and its continuation

# These options of generation cannot change a greedy choice.
SAMPLING_OPTIONS = ("temperature", "top_p", "top_k", "min_p")
GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}

logger = logging.getLogger(__name__)


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Follows the rules of the harness's Hugging Face class, with the model's own `forward`.

    Rows are padded on the right. A scan has no mask, so padding on the left would move its state.
    """

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        subject.require_causal()
        self.subject, self.model, self._device = subject, subject.model, subject.device
        self.name, source = subject.weights.name, subject.weights.source
        own_tokenizer = tokenizer_for(subject.passes, assume=True)
        self.max_length = self.model.context
        self.plain = self.model if isinstance(self.model, PlainLM) else None
        if self.plain and isinstance(source, str):
            self.tokenizer = pretrained_tokenizer(source)
            length = rules.resolve_max_length(self.plain.network.config, self.tokenizer)
            self.max_length = min(length, self.plain.position_limit or length)
        else:
            self.tokenizer = _as_pretrained(own_tokenizer)
            self.tokenizer.chat_template = chat_template(subject.weights)
        self._has_warned_of_merges = False

    @property
    def eot_token_id(self) -> int:
        token = self.tokenizer.eos_token_id
        if token is None and self.plain:
            token = self.plain.end_of_text
        if token is None:
            raise Unsupported(f"{self.name}: names no end-of-text token")
        return int(token)

    @property
    def prefix_token_id(self) -> int:
        """The token that a text with no context is predicted from."""
        token = self.tokenizer.bos_token_id
        return self.eot_token_id if token is None else int(token)

    @property
    def tokenizer_name(self) -> str:
        return self.name.replace("/", "__")

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        if not self.tokenizer.chat_template:
            raise Unsupported(f"{self.name}: its tokenizer has no chat template")
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        """By default it adds what the tokenizer asks for, unless the text spells its own start."""
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def loglikelihood(
        self, requests: list[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        texts = [request.args for request in requests]
        return self._loglikelihood_tokens([(pair, *self._split(*pair)) for pair in texts])

    def _split(self, context: str, continuation: str) -> Pair:
        """Tokenises the two as one text, and parts it after as many tokens as the context has."""
        if context:
            given, scored = self._encode_pair(context, continuation)
        else:
            given, scored = [], self.tok_encode(continuation, add_special_tokens=False)
            if scored[:1] == [self.prefix_token_id]:
                given, scored = scored[:1], scored[1:]
        if continuation and not scored:
            raise AuditError(
                f"the continuation {continuation[:40]!r} adds no token to {context[-40:]!r}, so it"
                " has no likelihood of its own; end the context where a token ends"
            )
        if context and not self._has_warned_of_merges:
            self._warn_of_a_merge(context, continuation, given)
        return given or [self.prefix_token_id], scored

    def _warn_of_a_merge(self, context: str, continuation: str, given: list[int]) -> None:
        if self.tok_encode(context + continuation)[: len(given)] != given:
            self._has_warned_of_merges = True
            logger.warning(
                "%r changes the last token of %r. As in the harness's own class, that token is not"
                " scored. Later requests of this kind are not reported.",
                continuation[:40],
                context[-40:],
            )

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        answers = self._score([(context, continuation) for _, context, continuation in requests])
        for (texts, *_ids), answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, answer)
        return answers

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        answers = []
        for request in requests:
            answers.append(self._rolling(self.tok_encode(request.args[0])))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, answers[-1])
        return answers

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        answers = []
        for request in requests:
            answers.append(self._generate(*request.args))
            self.cache_hook.add_partial("generate_until", request.args, answers[-1])
        return answers

    def _rolling(self, ids: list[int]) -> float:
        """Scores each id exactly once. The first one is predicted from the prefix token."""
        windows = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
        return sum(nats for nats, _ in self._score(list(map(make_disjoint_window, windows))))

    def _as_row(self, ids: list[int]) -> torch.Tensor:
        if (largest := max(ids)) >= self.model.vocab_size:
            raise AuditError(f"{self.name}: its tokenizer gives {largest}, beyond its vocabulary")
        return torch.tensor(ids, device=self._device)

    def _score(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        """For ([a, b], [c, d]) it runs [a, b, c], and reads c and d off the last two positions."""
        if any(len(continuation) > self.max_length for _, continuation in pairs):
            raise AuditError(f"a continuation is longer than the context of {self.max_length:,}")
        rows = [
            [*context, *continuation][-self.max_length - 1 :] for context, continuation in pairs
        ]
        results = [(0.0, True)] * len(pairs)  # The empty string is certain, and keeps this.
        todo = sorted((i for i in range(len(pairs)) if pairs[i][1]), key=lambda i: -len(rows[i]))

        def score_batch(size: int) -> None:
            batch = todo[:size]
            ids = pad_sequence([self._as_row(rows[i]) for i in batch], batch_first=True)
            logits = self.model.forward(ids[:, :-1])
            for place, index in enumerate(batch):
                end = len(rows[index]) - 1
                start = end - len(pairs[index][1])
                targets, scored = ids[place, start + 1 : end + 1], logits[place, start:end]
                losses = scan_vocabulary(columns, scored, targets, self.model.vocab_size).losses
                if losses.isnan().any():
                    raise AuditError(f"{self.name}: its logits are not finite")
                results[index] = -float(losses.sum()), bool((scored.argmax(1) == targets).all())
            del todo[:size]

        while todo:
            self.subject.passes.fitting((len(todo), len(rows[todo[0]])), score_batch)
        return results

    @torch.no_grad()
    def _generate(self, context: str, options: dict[str, Any]) -> str:
        options = dict(rules.normalize_gen_kwargs(options))
        end = self.tokenizer.decode(self.eot_token_id)
        stops = [stop for stop in rules.handle_stop_sequences(options.pop("until"), end) if stop]
        new_tokens, length = options.pop("max_gen_toks"), options.pop("max_length", None)
        if not options["do_sample"]:
            options = {key: value for key, value in options.items() if key not in SAMPLING_OPTIONS}
        asked = [key for key, value in options.items() if (key, value) not in GREEDY.items()]
        if asked and not self.plain:
            raise Unsupported(f"this task sets {asked[0]}; only greedy generation is supported")
        if (room := self.max_length - new_tokens) < 1:
            raise AuditError(f"max_gen_toks must be below the context of {self.max_length:,}")
        prompt = self._as_row((self.tok_encode(context) or [self.prefix_token_id])[-room:])
        length = length or len(prompt) + new_tokens
        use_true_fp32()
        if self.plain:  # Transformers applies the model's own generation config.
            tokens = self.plain.network.generate(
                input_ids=prompt[None],
                attention_mask=torch.ones_like(prompt[None]),
                max_length=length,
                stopping_criteria=stop_sequences_criteria(self.tokenizer, stops, len(prompt), 1),
                pad_token_id=self.eot_token_id,
                **options,
            )[0, len(prompt) :].tolist()
        else:
            tokens = self._greedy(prompt, length - len(prompt), stops)
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        return str(rules.postprocess_generated_text(text, stops, None))

    def _greedy(self, prompt: torch.Tensor, count: int, stops: list[str]) -> list[int]:
        tokens: list[int] = []
        for token in islice(generate(self.model, prompt.tolist(), self._device), max(count, 0)):
            tokens.append(token)
            if any(stop in self.tokenizer.decode(tokens) for stop in stops):
                break
        return tokens


def _as_pretrained(spelling: Tokenizer) -> Any:
    """Gives a checkpoint's tokenizer the interface that a Hub model's has."""
    start, usual = start_token(spelling), map(spelling.token_to_id, SEPARATORS)
    end = next((token for token in (separator(spelling), *usual) if token is not None), None)
    return PreTrainedTokenizerFast(
        tokenizer_object=spelling,
        bos_token=None if start is None else spelling.id_to_token(start),
        eos_token=None if end is None else spelling.id_to_token(end),
    )
