"""Tiny tokenizers of the main families, and tiny plain models to go with them."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

PROSE = "The ferry left the harbour at dawn, and they went to work at 1920 sharp. It's a café.\n"
SPECIAL = ["<unk>", "<s>", "</s>", "<turn>"]
VOCABULARY = 400
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 24,
    "initializer_range": 0.5,
}
FAMILIES = ("gpt2", "llama3", "llama2", "unigram", "wordpiece")


def _trained(model, trainer, splitter, **options):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = splitter
    options = {"vocab_size": 330, "special_tokens": SPECIAL, "show_progress": False, **options}
    tokenizer.train_from_iterator([PROSE] * 3, trainer(**options))
    return tokenizer


@cache
def _definition(family):
    if family in ("gpt2", "llama3"):
        splitter = splitters.ByteLevel(add_prefix_space=False)
        alphabet = splitter.alphabet()
        tokenizer = _trained(models.BPE(), trainers.BpeTrainer, splitter, initial_alphabet=alphabet)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    elif family == "llama2":  # It has byte fallback, and does not split a text into words.
        merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("o", "r"), ("or", "k"), ("▁", "▁")]
        pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
        pieces += [*"▁abcdefghijklmnopqrstuvwxyz.,", *map("".join, merges)]
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
        tokenizer.add_special_tokens(SPECIAL)
        tokenizer.pre_tokenizer = splitters.Metaspace(prepend_scheme="first", split=False)
        steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    elif family == "unigram":
        tokenizer = _trained(
            models.Unigram(), trainers.UnigramTrainer, splitters.Metaspace(), unk_token="<unk>"
        )
        tokenizer.normalizer, tokenizer.decoder = normalizers.NFKC(), decoders.Metaspace()
    else:
        model = models.WordPiece(unk_token="<unk>")
        tokenizer = _trained(model, trainers.WordPieceTrainer, splitters.BertPreTokenizer())
        tokenizer.normalizer, tokenizer.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
    if family.startswith("llama"):
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return tokenizer.to_str()


def tokenizer_of(family):
    return Tokenizer.from_str(_definition(family))


def llama(**changes):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | changes)).eval()


def save(folder, network, family):
    network.eval().save_pretrained(folder)
    names = {"eos_token": "</s>", "unk_token": "<unk>"}
    names |= {"bos_token": "<s>"} if family.startswith("llama") else {}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer_of(family), **names)
    wrapped.save_pretrained(folder)
    return str(folder)
