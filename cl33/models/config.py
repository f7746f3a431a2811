"""The settings of the language model and of the probe. Checkpoints store them as primitives."""

import math
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Size = Annotated[int, Field(gt=0, strict=True)]
Scale = Annotated[float, Field(ge=1e-6, le=1)]
Design = Literal["whole", "no_tower", "identity_scan", "plain"]
# The cut of each memory, and the setting that turns that memory on.
MEMORY_CUTS = {"wedge_off": "wedge_memory", "tape_off": "tape_depth"}


class LMConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    vocab_size: Size = 50257
    context: Size = 1024
    blocks: Size = 8
    # The emitter.
    width: Size = 128
    layers: Annotated[int, Field(ge=0, strict=True)] = 3  # With 0, it sees one token at a time.
    heads: Size = 4
    mlp_width: Size = 384
    # If it is set, the model sees each id modulo this. The navigation task hides its labels there.
    visible_ids: Size | None = None
    # These bound the coefficients of Bs. Boosts of order one make the scan chaotic: its gradients
    # drown the emitter's, and only a few steps can be undone in floating point. Small rotations
    # let a state remember more than a token or two. Our recipes set both scales and `attention`.
    # The defaults are what a checkpoint that stores none of the three was trained with.
    boost_scale: Scale = 1.0
    rotation_scale: Annotated[float, Field(ge=1e-6, le=math.pi)] = 1.0
    # The readout.
    attention: Literal["states", "record"] = "states"  # See `Readout.attention_inputs`.
    # Two optional memories, which are our own reading of the release's file names.
    wedge_memory: bool | Literal["pairs"] = False  # See `WedgeMemory`.
    tape_depth: Annotated[int, Field(ge=0, strict=True)] = 0  # The steps that the tape undoes.
    tape_reads: Literal["states", "steps"] = "states"  # See `TapeMemory`.
    tower_width: Size = 512
    features: Size = 128
    tied: bool = True
    # Removes the constant term: the features of an empty record are subtracted, and the head has no
    # bias. With no operators the model then gives every token the same probability.
    centred: bool = False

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
    rank: Size | None = None  # It factorises the output layer, which is most of a probe's size.
    activation: str = "gelu"


# The model card gives the record, the context, the vocabulary and the number of parameters.
# How those parameters divide between the parts is our guess.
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
