"""Conversations: their tokens, their template, and the ids that a model gets for them."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, model_validator
from tokenizers import AddedToken, Tokenizer, normalizers

from cl33.text.tokenizer import as_pretrained, load_tokenizer, with_tokens

END_OF_TURN, PERSONA = "<|end|>", "<|persona|>"
CHAT_TOKENS = ("<|system|>", "<|user|>", "<|assistant|>", END_OF_TURN, PERSONA)
# No space stands before an answer, because lm-eval adds none to a choice under a chat template.
TEMPLATE = """\
{%- for message in messages -%}
  {%- if message.role not in ('system', 'user', 'assistant') -%}
    {{- raise_exception('unknown role: ' ~ message.role) -}}
  {%- endif -%}
  {%- if message.content is string -%}
    {%- set text = message.content -%}
  {%- elif message.content | rejectattr('type', 'equalto', 'text') | list -%}
    {{- raise_exception('a message may hold only text') -}}
  {%- else -%}
    {%- set text = message.content | map(attribute='text') | join -%}
  {%- endif -%}
  <|{{ message.role }}|>
  {%- if message.role == 'assistant' -%}
    {%- generation -%}{{ text }}<|end|>{%- endgeneration -%}
  {%- else -%}
    {{ text }}<|end|>
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}<|assistant|>{%- endif -%}
"""


# Release 0.4 stored a template that starts like this, and puts a space before each text.
_SPACED_START = "{% for message in messages %}<|{{ message.role }}|>"
# This noncharacter is put inside a special token that a user typed, which then stays text.
_BREAK = "\ufdd0"
# Other trainers read these keys of a conversation, and they change what is said or trained.
_UNSUPPORTED = ("tools", "functions", "documents", "chat_template_kwargs", "weight", "loss_mask")
_SAYS_NOTHING = ("id", "timestamp", "created_at", "metadata")


def upgraded_template(stored: str) -> str:
    is_spaced = stored.startswith(_SPACED_START)
    return TEMPLATE.replace("{{ text }}", "{{ ' ' ~ text }}") if is_spaced else stored


def _refuse(row: dict[str, Any], keys: Iterable[str]) -> None:
    for key in keys:
        is_default = key == "weight" and str(row.get(key)) in ("1", "1.0")
        if not is_default and row.get(key) not in (None, "", [], {}):
            raise ValueError(f"{key}: cl33 cannot honour this key; apply it yourself, or drop it")


class Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str

    @model_validator(mode="before")
    @classmethod
    def _has_only_text(cls, row: Any) -> Any:
        if not isinstance(row, dict):
            return row
        _refuse(row, (key for key in row if key not in (*cls.model_fields, *_SAYS_NOTHING)))
        parts = row.get("content")
        if isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
            if any(part.get("type") != "text" or "text" not in part for part in parts):
                raise ValueError("content: a message may hold only text")
            return row | {"content": "".join(str(part["text"]) for part in parts)}
        return row


class Conversation(BaseModel):
    messages: list[Message] = Field(min_length=1)
    persona: str | None = None

    @classmethod
    def of(cls, *turns: str, persona: str | None = None) -> Self:
        """The user has the first turn, and then the two sides alternate."""
        messages = [
            Message(role="assistant" if number % 2 else "user", content=text)
            for number, text in enumerate(turns)
        ]
        return cls(messages=messages, persona=persona)

    @model_validator(mode="before")
    @classmethod
    def _takes_every_key(cls, row: Any) -> Any:
        if not isinstance(row, dict):
            return row
        _refuse(row, _UNSUPPORTED)
        if row.get("system") and isinstance(row.get("messages"), list):
            first = {"role": "system", "content": row["system"]}
            return row | {"messages": [first, *row["messages"]]}
        return row

    @model_validator(mode="after")
    def _is_text(self) -> Self:
        for text in (self.persona or "", *(message.content for message in self.messages)):
            text.encode()  # Half of a surrogate pair raises a ValueError.
        return self


class Encoded(NamedTuple):
    persona: list[int]  # It is empty if no persona is pinned.
    ids: list[int]
    is_answer: list[int]  # 1 for each id that the assistant wrote, and otherwise 0.


class Chat:
    """Applies the chat template of a tokenizer from `transformers`, of which it keeps a copy."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = deepcopy(tokenizer)
        backend = self.tokenizer.backend_tokenizer
        specials = [one for one in backend.get_added_tokens_decoder().values() if one.special]
        # Special tokens are looked for first, and only then are the breaks taken out.
        unnormalised = (one.__getstate__() | {"normalized": False} for one in specials)
        backend.add_special_tokens([AddedToken(**settings) for settings in unnormalised])
        steps = [normalizers.Replace(_BREAK, ""), *filter(None, [backend.normalizer])]
        backend.normalizer = normalizers.Sequence(steps)
        self._specials = [token.content for token in specials]

    @classmethod
    def of(cls, tokenizer: Tokenizer | None) -> Self:
        """Gives a tokenizer our tokens and our template. None stands for GPT-2's."""
        spliced = with_tokens(tokenizer or load_tokenizer(), CHAT_TOKENS, special=True)
        return cls(as_pretrained(spliced, TEMPLATE))

    def _as_text(self, typed: str) -> str:
        for token in self._specials:
            typed = typed.replace(token, token[0] + _BREAK + token[1:])
        return typed

    def persona(self, text: str | None) -> list[int]:
        marked = f"{PERSONA} {self._as_text(text)}{END_OF_TURN}" if text else ""
        return self.tokenizer.encode(marked, add_special_tokens=False)

    def prompt(self, conversation: Conversation) -> list[int]:
        """Returns the ids up to where the assistant's next answer starts."""
        return self._apply(conversation, add_generation_prompt=True)["input_ids"]

    def encode(self, conversations: Sequence[Conversation]) -> list[Encoded]:
        found = (self._apply(one, return_assistant_tokens_mask=True) for one in conversations)
        return [
            Encoded(self.persona(conversation.persona), one["input_ids"], one["assistant_masks"])
            for conversation, one in zip(conversations, found, strict=True)
        ]

    def _apply(self, conversation: Conversation, **options: bool) -> Any:
        messages = [
            {"role": one.role, "content": self._as_text(one.content)}
            for one in conversation.messages
        ]
        return self.tokenizer.apply_chat_template(messages, return_dict=True, **options)
