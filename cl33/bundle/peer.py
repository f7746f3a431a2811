"""The model that Table 1b compares with, and names on the Hub that carry a revision."""

from pathlib import Path

# The prose checkpoint saw 11.2B tokens: Pythia's step 5,340, at 2,097,152 tokens a step. Pythia is
# published every 1,000 steps.
MATCHED_PEER = "EleutherAI/pythia-160m@step5000"


def split_revision(name: str) -> tuple[str, str | None]:
    """From org/model@revision to its two parts. A folder keeps its whole name."""
    repository, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
    return repository, revision or None


def download_command(name: str) -> str:
    repository, revision = split_revision(name)
    return f"hf download {repository}" + (f" --revision {revision}" if revision else "")


def matching_caution(peer: str) -> str:
    if peer == MATCHED_PEER:
        return f"the peer {peer} is token-matched to the paper's prose checkpoint, and to no other"
    return f"the peer {peer} is not token-matched; the paper's is nearest to {MATCHED_PEER}"
