"""The model's settings, as `transformers` stores them. cl33's `LMConfig` explains each."""

from typing import Any

from transformers import LlamaConfig, PreTrainedConfig


class OperatorConfig(PreTrainedConfig):  # type: ignore[misc]
    model_type = "cl33_oplm"
    _auto_class = "AutoConfig"  # With this, `save_pretrained` copies the code too.
    has_no_defaults_at_init = True
    keys_to_ignore_at_inference = ["cache", "past_key_values"]  # noqa: RUF012
    attribute_map = {  # noqa: RUF012
        "max_position_embeddings": "context",
        "hidden_size": "width",
        "num_hidden_layers": "layers",
        "num_attention_heads": "heads",
        "tie_word_embeddings": "tied",
    }


def backbone_config(config: Any) -> LlamaConfig:
    """Llama's rotary positions let a model train on short rows and finish on long ones."""
    settings = {
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.context,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "use_cache": False,
    }
    return LlamaConfig.from_dict(settings)
