"""Names of plain models on the Hub or in folders, and the peer that Table 1b compares with."""

from pathlib import Path

from cl33.bundle.damage import incompleteness
from cl33.errors import AuditError

# The prose checkpoint saw 11.2B tokens: Pythia's step 5,340, at 2,097,152 tokens a step. Pythia is
# published every 1,000 steps.
MATCHED_PEER = "EleutherAI/pythia-160m@step5000"


def split_revision(name: str) -> tuple[str, str | None]:
    """Splits org/model@revision into its two parts. A folder keeps its whole name."""
    repository, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
    return repository, revision or None


def require_complete_files(name: str) -> None:
    """After a model's folder has failed to load, names a file in it that is incomplete."""
    # Formats for other frameworks are often left as pointers on purpose, so they do not count.
    for pattern in ("*.safetensors", "*.json", "*.txt", "*.model", "pytorch_model*.bin"):
        for path in sorted(Path(name).glob(pattern)):
            if path.is_file() and (cause := incompleteness(path)):
                raise AuditError(f"{path}: {cause}")


def download_command(name: str) -> str:
    repository, revision = split_revision(name)
    return f"hf download {repository}" + (f" --revision {revision}" if revision else "")


def matching_caution(peer: str) -> str:
    if peer == MATCHED_PEER:
        return f"the peer {peer} is token-matched to the paper's prose checkpoint, and to no other"
    return f"the peer {peer} is not token-matched; the paper's is nearest to {MATCHED_PEER}"
