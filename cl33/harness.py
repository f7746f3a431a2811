"""Makes any subject a model of lm-evaluation-harness. See docs/researchers.md."""

from typing import Any

from cl33.errors import Unsupported
from cl33.models.causal_lm import ProtocolLM
from cl33.models.designs import OperatorLM
from cl33.models.plain import PlainLM
from cl33.runtime.subject import Subject
from cl33.runtime.vocabulary import end_tokens, pretrained_for

try:
    from lm_eval.models.huggingface import HFLM
except ImportError as error:
    raise Unsupported('it needs lm-eval: in a clone of cl33, pip install ".[harness]"') from error


class HarnessModel(HFLM):  # type: ignore[misc]
    """The harness's own class, on a subject's verified weights. `options` are that class's."""

    def __init__(self, subject: Subject, **options: Any) -> None:
        subject.require_causal()
        model, tokenizer = subject.model, pretrained_for(subject.passes, assume=True)
        is_native = isinstance(model, OperatorLM | PlainLM)
        network = model.network if is_native else ProtocolLM(model, subject.device)  # type: ignore[attr-defined]
        if not isinstance(subject.weights.source, str):  # A Hub model has end tokens of its own.
            network.generation_config.eos_token_id = end_tokens(tokenizer) or None
        limit = model.position_limit if isinstance(model, PlainLM) else model.context
        # The cache of logits confuses two requests that part the same tokens at different places.
        defaults = {"backend": "causal", "max_length": limit, "logits_cache": False}
        super().__init__(network, tokenizer=tokenizer, **defaults | options)
        self.pretrained = subject.weights.name

    def get_model_info(self) -> dict[str, str]:
        """The harness would ask the Hub about a name that is a local file's."""
        return {"model_name": self.pretrained}
