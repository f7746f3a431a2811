"""Conversations: their tokens, their template, and the ids that a model gets for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, model_validator
from tokenizers import Tokenizer

from cl33.bundle.tokenizer import load_tokenizer, with_tokens

END_OF_TURN, PERSONA = "<|end|>", "<|persona|>"
CHAT_TOKENS = ("<|system|>", "<|user|>", "<|assistant|>", END_OF_TURN, PERSONA)
# A checkpoint that was tuned on conversations stores its template under this key.
TEMPLATE_KEY = "chat_template"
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


class Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str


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

    @model_validator(mode="after")
    def _is_plain_text(self) -> Self:
        """A chat token inside a message would forge a turn or a persona."""
        for text in (self.persona or "", *(message.content for message in self.messages)):
            text.encode()  # Half of a surrogate pair raises a ValueError.
            if token := next((token for token in CHAT_TOKENS if token in text), None):
                raise ValueError(f"holds {token}, which only the chat template may write")
        return self


class Encoded(NamedTuple):
    persona: list[int]  # It is empty if no persona is pinned.
    ids: list[int]
    is_answer: list[int]  # 1 for each id that the assistant wrote, and otherwise 0.


@dataclass(frozen=True)
class Chat:
    """Applies the chat template of a tokenizer from `transformers`."""

    tokenizer: Any

    @classmethod
    def of(cls, tokenizer: Tokenizer | None, template: str = TEMPLATE) -> Self:
        """None stands for GPT-2's tokenizer."""
        from transformers import PreTrainedTokenizerFast

        spliced = with_tokens(tokenizer or load_tokenizer(), CHAT_TOKENS, special=True)
        return cls(PreTrainedTokenizerFast(tokenizer_object=spliced, chat_template=template))

    @property
    def end_of_turn(self) -> int | None:
        """A Hub model's template ends a turn with that tokenizer's own end token."""
        return self.tokenizer.get_added_vocab().get(END_OF_TURN, self.tokenizer.eos_token_id)

    def persona(self, text: str | None) -> list[int]:
        marked = f"{PERSONA} {text}{END_OF_TURN}" if text else ""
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
        messages = [message.model_dump() for message in conversation.messages]
        return self.tokenizer.apply_chat_template(messages, return_dict=True, **options)
