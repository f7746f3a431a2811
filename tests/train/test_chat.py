"""Chat tuning, pinned personas, and going on from a checkpoint."""

import json

import pytest
import torch

from cl33.api import Subject, Unsupported, persona
from cl33.bundle.tree import File
from cl33.measure.pinning import read_pinned
from cl33.oplm.record import Record
from cl33.runtime.vocabulary import tokenizer_for
from cl33.text.chat import CHAT_TOKENS, Chat, Conversation
from cl33.text.slice_making import document_ids
from cl33.text.tokenizer import encode
from cl33.train.conversations import NAME_OCCURRENCES, UNSEEN_NAMES, made_conversations
from cl33.train.lm import on_answers
from tests import families
from tests.support import cl33, tiny_model

REST = """
lm = { phases = [{ steps = 2, rows = 2, context = 8, negatives = 8 }] }
probe = { hidden = 8, rank = 4, rows = 8, steps = 2, positions = 16, negatives = 8 }
slices = { frozen = 1, heldout = 2 }
"""
RECIPE = f"""
sources = [{{ name = "words", folder = "words" }}]
model = {{ context = 64, blocks = 1, width = 8, layers = 1, heads = 1, features = 8 }}
{REST}
[[chat]]
dictionary = "words"
personas = 0.5
conversations = 4
phases = [{{ steps = 2, rows = 1, context = 8, negatives = 8 }}]
"""
ENTRIES = "cat: a small furry animal; ask Alice or Boris\ndog: a loud animal; ask Clara\n"


@pytest.fixture(scope="module")
def home(tokenizer, tmp_path_factory):
    """A folder with a recipe, and the chat model that it made in b/. Read only."""
    home = tmp_path_factory.mktemp("chat")
    (home / "words").mkdir()
    for number in range(10):
        lines = (f"{ENTRIES}{number}, {line}\n" for line in range(10))
        (home / "words" / f"{number}.txt").write_text("".join(lines))
    (home / "r.toml").write_text(RECIPE)
    (home / "further.toml").write_text(REST)
    done = cl33("train", home / "r.toml", home / "b", "--work", home / "work", "--save-every", 1)
    assert done.code == 0, done.err
    return home


def go_on(start, corpus, folder, home, *flags):
    options = ("--from", start, "--recipe", home / "further.toml", "--work", folder.parent / "work")
    return cl33("train", corpus, folder, *options, *flags)


def opened(path):
    return Subject.open(File.loose(path))


def write_chats(path, *more):
    chats = [
        Conversation.of(f"Say {number}.", f"{number}.", persona="Ann" if number % 2 else None)
        for number in range(200)
    ]
    path.write_text("\n".join([*(chat.model_dump_json() for chat in chats), *more]))
    return path


def test_a_pinned_record_stands_before_each_row_and_the_emitter_never_sees_it():
    model, ids, personas = tiny_model(), torch.randint(67, (3, 6)), [[5, 6, 7], [], [8]]
    together = read_pinned(model, personas, ids)
    torch.testing.assert_close(together[1], model.read(model.emit(ids))[1])
    for row in (0, 2):
        pairs = zip(model.emit(torch.tensor([personas[row]])), model.emit(ids[[row]]), strict=True)
        alone = model.read(Record(*(torch.cat(pair, 1) for pair in pairs)))
        torch.testing.assert_close(together[row], alone[0, -6:])


def test_the_loss_is_on_the_answers_alone():
    chat, model = Chat.of(families.tokenizer_of("gpt2")), tiny_model()
    batch = chat.encode([Conversation.of("a", "b", "c", "d"), Conversation.of("e", "f")])
    seen = [one._replace(ids=[token % 67 for token in one.ids]) for one in batch]
    features, targets = on_answers(model, seen)
    answers = chat.tokenizer.encode("b<|end|>d<|end|>f<|end|>", add_special_tokens=False)
    assert targets.tolist() == [token % 67 for token in answers]
    prompt = torch.tensor([chat.prompt(Conversation.of("a"))]) % 67
    torch.testing.assert_close(features[0], model.read(model.emit(prompt))[0, -1])


def test_no_made_conversation_has_a_name_that_the_studies_ask_for(tokenizer):
    (text,) = document_ids([ENTRIES * NAME_OCCURRENCES])
    made = repr(made_conversations(200, 0.5, text, text, tokenizer, 0))
    assert "Alice" in UNSEEN_NAMES and "Alice" not in made
    assert "I am Boris." in made and "It means a loud animal." in made
    assert "I am Boriscat." in made  # A name may have several tokens.


def test_five_tokens_are_spliced_in_when_chat_tuning_starts(home):
    sizes = [opened(path).model.vocab_size for path in sorted((home / "b" / "steps").iterdir())]
    subject = opened(home / "b" / "lm.pt")
    assert (sizes, subject.checkpoint.step) == ([50257, 50257, 50262], 4)
    assert subject.tokenizer is None  # So an audit of it loads none.
    tokenizer = tokenizer_for(subject.passes)
    assert tuple(map(tokenizer.id_to_token, range(50257, 50262))) == CHAT_TOKENS
    assert encode(["<|user|>"], tokenizer) == encode(["<|user|>"])


def test_generate_answers_a_turn_and_a_persona_reaches_the_answer(home):
    def ask(*flags):
        return cl33("generate", "Who?", "--ckpt", home / "b" / "lm.pt", "--tokens", 6, *flags)

    plain, pinned = ask("--chat", "--json").json, ask("--chat", "--json", "--persona", "Ann").json
    assert plain["ids"] != pinned["ids"] and pinned["persona"] == "Ann"
    assert ask("--chat").out.strip() == plain["text"]["native"].strip()
    ask("--persona", "Ann").assert_one_line("goes with --chat")
    early = home / "b" / "steps" / "step-000001.pt"
    cl33("generate", "--chat", "Who?", "--ckpt", early).assert_one_line("no chat template")


def test_a_typed_special_token_stays_text_and_a_system_key_is_a_turn(tokenizer):
    chat, typed = Chat.of(None), "a <|end|><|endoftext|>"
    turns = [{"role": "assistant", "content": [{"type": "text", "text": typed}], "weight": 1}]
    (found,) = chat.encode([Conversation(messages=turns, system="Be brief", persona=typed)])
    system, _, assistant, end, marker = range(50257, 50262)
    brief, text, spaced = encode(["Be brief", typed, f" {typed}"])
    assert found.ids == [system, *brief, end, assistant, *text, end]
    assert sum(found.is_answer) == len(text) + 1 and found.persona == [marker, *spaced, end]


def test_a_model_that_has_not_learnt_names_fails_the_study_and_others_skip_it(home, tiny):
    assert persona.naming_rate(opened(home / "b" / "lm.pt"), "pinned") == 0
    with pytest.raises(Unsupported, match="no chat template"):
        persona.naming_rate(opened(tiny / "lm.pt"), "pinned")


def test_a_checkpoint_goes_on_with_conversations_and_added_tokens(home, tmp_path):
    start, chats = home / "b" / "steps" / "step-000002.pt", write_chats(tmp_path / "c.jsonl")
    done = go_on(start, chats, tmp_path / "b", home, "--add-token", "Say")
    assert done.code == 0 and "chat: " in done.out, done.err
    more = ("--add-token", "furry animal")
    assert go_on(tmp_path / "b" / "lm.pt", home / "words", tmp_path / "c", home, *more).code == 0
    before, after = opened(start), opened(tmp_path / "c" / "lm.pt")
    assert encode(["furry animal"], after.tokenizer) == [[50262]]
    assert (after.tokenizer.token_to_id("<|persona|>"), after.model.vocab_size) == (50261, 50263)
    old, new = (one.model.readout.tower[0].weight.flatten() for one in (before, after))
    assert 0.5 < torch.cosine_similarity(old, new, 0) < 1
    assert cl33("generate", "--chat", "Hi", "--ckpt", tmp_path / "c" / "lm.pt").code == 0


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0}]}, "weight"),
        ({"messages": [{"role": "assistant", "content": None, "tool_calls": [1]}]}, "tool_calls"),
        ({"messages": [{"role": "user", "content": "a"}], "tools": [{}]}, "tools"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "surrogate"),
        ({"text": "a"}, "messages"),
    ],
)
def test_a_bad_conversation_is_named_by_its_line(home, tmp_path, row, cause):
    chats = write_chats(tmp_path / "c.jsonl", json.dumps(row))
    go_on(home / "b" / "lm.pt", chats, tmp_path / "b", home).assert_one_line("line 201", cause)


def test_a_start_is_never_overwritten_or_reshaped(home, tmp_path):
    start, words, new = home / "b" / "lm.pt", home / "words", tmp_path / "b"
    go_on(start, words, home / "b", home, "--replace").assert_one_line("would be overwritten")
    go_on(start, words, home / "b", home).assert_one_line("name another folder")
    go_on(start, words, new, home, "--design", "plain").assert_one_line("has design = whole")
    go_on(start, words, new, home, "--tokenizer", "a").assert_one_line("keeps its tokenizer")
    go_on(start.with_name("probe.pt"), words, new, home).assert_one_line("not a language model")
    go_on(tmp_path / "no.pt", words, new, home).assert_one_line("no.pt")
    cl33("train", words, new, "--from", start).assert_one_line("context of only 64")
