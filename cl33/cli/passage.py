"""Shows a text beside the probe's decoding of it, with the misses marked."""

from rich.cells import cell_len, set_cell_size
from tokenizers import Tokenizer

from cl33.errors import visible
from cl33.text.tokenizer import decode_in_text, spell, spell_in_text

COLUMN = 38


def side_by_side(
    ids: list[int], predictions: list[int], tokenizer: Tokenizer
) -> tuple[list[str], list[dict[str, object]]]:
    """Returns terminal lines, with wrong tokens in [brackets], and a list of tokens for JSON."""
    tokens: list[dict[str, object]] = [
        {"text": spell(token, tokenizer), "decoded": spell(guess, tokenizer), "hit": token == guess}
        for token, guess in zip(ids, predictions, strict=True)
    ]
    lines = [("text", "decoded from the operators"), ("", "")]
    for text, decoded, hit in _pieces(ids, predictions, tokenizer):
        left, right = (visible(side if hit else f"[{side}]") for side in (text, decoded))
        if max(cell_len(lines[-1][0] + left), cell_len(lines[-1][1] + right)) > COLUMN:
            lines.append(("", ""))
        lines[-1] = (lines[-1][0] + left, lines[-1][1] + right)
    width = max(cell_len(left) for left, _ in lines)
    return [f"{set_cell_size(left, width)} | {right}" for left, right in lines], tokens


def _pieces(
    ids: list[int], predictions: list[int], tokenizer: Tokenizer
) -> list[tuple[str, str, bool]]:
    """Makes one piece of each token, but keeps the tokens of a split character together."""
    pieces, start = [], 0
    for end in range(1, len(ids) + 1):
        tokens, guesses = ids[start:end], predictions[start:end]
        text = decode_in_text(tokens, tokenizer)
        if not text.endswith("\ufffd") or len(tokens) == 4 or end == len(ids):
            guessed = "".join(spell_in_text(guess, tokenizer) for guess in guesses)
            pieces.append((text, text if tokens == guesses else guessed, tokens == guesses))
            start = end
    return pieces
