"""Collects the files, bindings and resumed rows that a run used, for the report."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cl33.runtime.subject import Subject


@dataclass
class Provenance:
    files: dict[str, str]  # The hash of each file that was read.
    bindings: dict[str, list[str]] = field(default_factory=dict)
    training: dict[str, dict[str, Any]] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)
    resumed: dict[str, list[int]] = field(default_factory=dict)
    witness: dict[str, str] = field(default_factory=dict)  # What the release's scripts printed.
    protocol: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)

    def add(self, subject: "Subject") -> None:
        # These import torch, which a run that loads no model does not need.
        from cl33.measure import assumptions, decoding
        from cl33.measure.devices import device_name, precision
        from cl33.oplm.record import SHUFFLE_SEED

        if subject.weights.evidence:
            self.bindings[subject.weights.name] = subject.weights.evidence
            if pinned := subject.weights.pinned:
                found = pinned.verified
                self.files = self.files | {f"{pinned.repository}/{found.file}": found.sha256}
        self.notes |= subject.passes.notes
        for script in subject.weights.scripts.values():
            self.witness |= script.outputs
        self.resumed |= subject.passes.resumed
        self.protocol = {
            "perplexity": "rows of T + 1 ids score T tokens; nats are summed in float64",
            "decoding": "every position, from the record rounded to float16",
            "ops_off": "Bs alone is zeroed",
            "readout_agreement_logits": assumptions.SAME_RESULT,
            "tie_margin": decoding.TIE_MARGIN,
            "swap_pairs": "every row",
            "shuffle_seed": SHUFFLE_SEED,
        }
        self.environment |= precision() | {f"device {subject.device}": device_name(subject.device)}
