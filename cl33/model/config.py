"""The shapes of the language model and of the probe. Primitives only, as checkpoints store them."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Size = Annotated[int, Field(gt=0, strict=True)]
Design = Literal["whole", "no_tower", "identity_scan", "plain"]


class LMConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    vocab_size: Size = 50257
    context: Size = 1024
    blocks: Size = 8
    # The emitter.
    width: Size = 128
    layers: Size = 3
    heads: Size = 4
    mlp_width: Size = 384
    # The readout.
    tower_width: Size = 512
    features: Size = 128
    tied: bool = True

    @model_validator(mode="after")
    def _shapes_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of 2 x heads")
        if self.tied and self.features != self.width:
            raise ValueError("a tied head needs features = width")
        return self


class ProbeConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    record_width: Size
    hidden: Size
    vocab_size: Size
    rank: Size | None = None  # factorises the output layer, which is most of a probe's size
    activation: str = "gelu"


# The card fixes the record, context, vocabulary and size. How the size divides is our reading.
PUBLISHED_SHAPE = LMConfig(
    vocab_size=50262,
    blocks=32,
    width=768,
    layers=12,
    heads=12,
    mlp_width=2048,
    tower_width=384,
    features=2200,
    tied=False,
)
PUBLISHED_PROBE_SHAPE = ProbeConfig(record_width=1440, hidden=2048, vocab_size=50262)
