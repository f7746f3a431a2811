"""The measuring protocol in a few lines, for a receipt."""

from typing import Any

from cl33.measure import assumptions, decoding
from cl33.record import SHUFFLE_SEED


def protocol_summary() -> dict[str, Any]:
    return {
        "perplexity": "rows of T + 1 ids score T tokens; nats are summed in float64",
        "decoding": "every position, from the record rounded to float16",
        "ops_off": "Bs alone is zeroed",
        "readout_agreement_logits": assumptions.SAME_RESULT,
        "tie_margin": decoding.TIE_MARGIN,
        "swap_pairs": "every row",
        "shuffle_seed": SHUFFLE_SEED,
    }
