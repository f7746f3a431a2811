"""A text beside its decoding, with the misses marked."""

from rich.cells import cell_len, set_cell_size

from cl33.bundle.tokenizer import load_tokenizer, spell
from cl33.report.notation import visible

COLUMN = 38


def side_by_side(
    ids: list[int], predictions: list[int]
) -> tuple[list[str], list[dict[str, object]]]:
    """Lines for a terminal, and the tokens for JSON. A miss stands in [brackets] on both sides."""
    tokens: list[dict[str, object]] = [
        {"text": spell(token), "decoded": spell(guess), "hit": token == guess}
        for token, guess in zip(ids, predictions, strict=True)
    ]
    lines = [("text", "decoded from the operators"), ("", "")]
    for text, decoded, hit in _pieces(ids, predictions):
        left, right = (visible(side if hit else f"[{side}]") for side in (text, decoded))
        if max(cell_len(lines[-1][0] + left), cell_len(lines[-1][1] + right)) > COLUMN:
            lines.append(("", ""))
        lines[-1] = (lines[-1][0] + left, lines[-1][1] + right)
    width = max(cell_len(left) for left, _ in lines)
    return [f"{set_cell_size(left, width)} | {right}" for left, right in lines], tokens


def _pieces(ids: list[int], predictions: list[int]) -> list[tuple[str, str, bool]]:
    """A token at a time, but the tokens of one split character stay together."""
    decode = load_tokenizer().decode
    pieces, start = [], 0
    for end in range(1, len(ids) + 1):
        tokens, guesses = ids[start:end], predictions[start:end]
        text = decode(tokens)
        if not text.endswith("\ufffd") or len(tokens) == 4 or end == len(ids):
            hit = tokens == guesses
            pieces.append((text, text if hit else "".join(map(spell, guesses)), hit))
            start = end
    return pieces
