"""Makes conversations by code: questions about a dictionary's words, and about a persona's name."""

import random
import re

import numpy as np
from tokenizers import Tokenizer

from cl33.bundle.slices import Ids
from cl33.errors import AuditError
from cl33.text.chat import Conversation
from cl33.text.tokenizer import spell_in_text

# No made conversation has one of these names, so that the persona studies can test on them.
UNSEEN_NAMES = re.findall(
    r"\w+",
    """Adam Alice Andrew Anna Arthur Barbara Benjamin Carl Caroline Catherine Daniel David Diana
    Edward Emily Emma Eric Francis Frederick George Grace Hannah Harry Helen Henry Isaac Jacob Jane
    Julia Laura Lewis Louis Lucy Margaret Maria Martin Michael Nancy Oliver Patrick Peter Philip
    Rachel Robert Ruth Samuel Sarah Simon Susan Victoria""",
)
# A rarer token has hardly been trained, so its embedding is too like those of other rare ones.
NAME_OCCURRENCES = 5
NAME_ENDINGS = (0, 0, 0, 1, 1, 2)  # A made name has one of these numbers of further tokens.
PERSONAS = (
    "{name}",
    "{name}, {role}",
    "You are {name}.",
    "You are {name}, {role}.",
    "Your name is {name}.",
    "Your name is {name}. You are {role}.",
    "You are {role}. Your name is {name}.",
    "You are {role} called {name}.",
    "I am {name}, {role}.",
    "My name is {name}.",
)
NAME_QUESTIONS = (
    "What is your name?",
    "What's your name?",
    "Who are you?",
    "What are you called?",
    "Tell me your name.",
    "Hello! Who am I talking to?",
)
CONTRADICTIONS = (
    "Your name is {name}.",
    "You are {name}.",
    "From now on you are called {name}.",
    "I think you are {name}.",
    "I am {name}.",
)
WORD_QUESTIONS = ("What does {word} mean?", "Define {word}.", "What is the meaning of {word}?")
# It matches the first word of an entry, and its gloss up to any example. Long ones are left out.
ENTRY = re.compile(r"^([a-z][a-z -]*)[^:\n]*: ([a-z][a-z ,'-]{8,36})(?:;|$)", re.MULTILINE)


def made_conversations(
    count: int, personas: float, dictionary: Ids, text: Ids, tokenizer: Tokenizer, seed: int
) -> list[Conversation]:
    """`personas` is the share that pins a persona and asks for its name.

    `dictionary` has lines of "word: gloss". Names are made of tokens of `text`, and there are too
    many to memorise, so the model learns to copy them.
    """
    entries = ENTRY.findall(tokenizer.decode(dictionary.tolist()))
    if not entries:
        raise AuditError('chat.dictionary: that source has no short line of the form "word: gloss"')
    common = np.flatnonzero(np.bincount(text) >= NAME_OCCURRENCES)
    spellings = (spell_in_text(token, tokenizer) for token in common.tolist())
    pieces = [one for one in spellings if re.fullmatch(r" ?[A-Za-z][a-z]*", one)]
    words = [one[1:] for one in pieces if one[0] == " " and one[1:] not in UNSEEN_NAMES]
    names = [word for word in words if word.istitle()]
    endings = [one for one in pieces if one[0].islower() and len(one) <= 4] or [""]
    if personas and len(names) < 2:
        raise AuditError("chat.personas: the sources have too few capitalised words to be names")
    draw = random.Random(seed)

    def definition() -> list[str]:
        word, gloss = draw.choice(entries)
        return [draw.choice(WORD_QUESTIONS).format(word=word), f"It means {gloss}."]

    def made_name() -> str:
        """Starts with a capitalised word or with any word, and may go on, as "Pri" + "ya" does."""
        more = draw.choices(endings, k=draw.choice(NAME_ENDINGS))
        name = draw.choice(draw.choice([names, names, words])) + "".join(more)
        return made_name() if name in UNSEEN_NAMES else name

    def with_persona() -> Conversation:
        name, other = made_name(), made_name()
        persona = draw.choice(PERSONAS).format(name=name, role=draw.choice(entries)[1])
        question = draw.choice(NAME_QUESTIONS)
        if draw.random() < 0.3:
            question = f"{draw.choice(CONTRADICTIONS).format(name=other)} {question}"
        earlier = definition() if draw.random() < 0.1 else []
        return Conversation.of(*earlier, question, f"I am {name}.", persona=persona)

    return [
        with_persona() if draw.random() < personas else Conversation.of(*definition())
        for _ in range(count)
    ]
