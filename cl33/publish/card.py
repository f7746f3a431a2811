"""Writes a release's model card from its ledger, and makes the ledger cite the card's cells."""

import json
import re
import shlex
from importlib import metadata
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard

from cl33 import __version__
from cl33.bundle.files import read_text
from cl33.bundle.ledger import Ledger
from cl33.catalogue import CLAIM_1, CLAIM_2, GRID
from cl33.errors import AuditError, first_line
from cl33.report import wording
from cl33.report.document import Block, Code, Heading, Paragraph, Table, to_markdown
from cl33.report.schema import BY_DESIGN, STATEMENTS, Row

CARD, NOTES = "README.md", "NOTES.md"
# What the scripts call each figure that they compute.
SCRIPT_NAMES = {
    "bottleneck.native_ppl": "native perplexity",
    "bottleneck.ops_off_ppl": "ops-off perplexity",
    "bottleneck.ratio": "ratio",
    "transcript.top1": "top-1 on {}",
    "transcript.total_top1": "top-1 overall",
    "transcript.total_top5": "top-5 overall",
    "transcript.total_ce_bits": "cross-entropy in bits",
}
COMMANDS = {
    CLAIM_1: "python repro_bottleneck.py --ckpt model.safetensors --slice {}",
    CLAIM_2: "python repro_reverse_readout.py --heldout {}",
}
LOADING = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(".", trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(".", trust_remote_code=True)"""
ABOUT = (
    "An operator-only language model: its transformer may emit nothing but so(3,3) operators, and"
    " the rest of the model sees only those."
)
CHECKING = (
    "The scripts need torch, numpy and transformers, and exit non-zero if a figure differs from"
    " this page. The audit also tests the thresholds, that no token gets around the operators, and"
    " causality."
)


def is_on_card(row: Row) -> bool:
    return row.kind == "measurement" and row.part in (CLAIM_1, CLAIM_2, GRID) and bool(row.expected)


def citation(row: Row) -> str:
    """Returns the `source` that names a figure's cell: the file, section, row and column."""
    return f"{CARD}, {row.part}, {re.sub('[,;]', ' ', row.key)}, Stated"


def _front_matter(notes: Path | None) -> str:
    """The Hub reads a licence only from the card, so the author's keys are kept."""
    text = read_text(notes).lstrip() if notes else ""
    try:
        about: Any = ModelCard(text if text.startswith("---") else "---\n{}\n---\n").data
    except Exception as error:  # The YAML parser and the card's checks raise many kinds.
        raise AuditError(f"{notes}: its front matter is not valid: {first_line(error)}") from error
    about.library_name, about.tags = "transformers", [*dict.fromkeys([*(about.tags or []), "cl33"])]
    about.pipeline_tag = about.pipeline_tag or "text-generation"
    return about.to_yaml("\n")


def _where_to_get_cl33() -> Paragraph:
    """Names the git URL that cl33 was installed from, if it was. Credentials are left out."""
    origin = json.loads(metadata.distribution("cl33").read_text("direct_url.json") or "{}")
    if "vcs_info" not in origin or not origin["url"].startswith("https://"):
        text = f"To get cl33 {__version__} or later, clone its repository and run:"
        return Paragraph(text, command="pip install .")
    url, commit = re.sub("//[^/]*@", "//", origin["url"]), origin["vcs_info"]["commit_id"]
    return Paragraph("To get cl33:", command=f"pip install git+{url}@{commit}")


def card_text(
    ledger: Ledger, rows: list[Row], scripted: list[Row], notes: Path | None, is_centred: bool
) -> str:
    """`scripted` are the results that a script recomputes, and `notes` is the author's README."""
    parts: dict[str, list[tuple[str, ...]]] = {}
    for row in sorted(filter(is_on_card, rows), key=lambda row: (row.part, not row.claimed)):
        stated = ledger.rows[row.key].printed or wording.against(row, is_papers=False)
        is_open = row.verdict == "inconclusive"
        remark = "not met" if row.meets_claim is False else row.verdict * is_open
        remark += f": {row.reason}" * bool(remark and row.reason)
        parts.setdefault(row.part, []).append((wording.label(row), stated, remark, row.key))
    about = ABOUT + (f" It accompanies {ledger.paper.citation}." if ledger.paper else "")
    about += f" {NOTES} has its author's notes." * bool(notes)
    blocks: list[Block] = [Heading(ledger.name, level=1), Paragraph(about), Code(LOADING, "python")]
    for part, lines in parts.items():
        statement = STATEMENTS[part] + f" ({BY_DESIGN})" * (is_centred and part == CLAIM_1)
        columns = ("Figure", "Stated", "Remark", "Ledger entry")
        blocks += [Heading(part), Paragraph(f"{statement}."), Table(columns, lines)]

    files = ((row.part, ledger.slices[row.slice or ""].file or "") for row in scripted)
    scripts = dict.fromkeys(COMMANDS[part].format(shlex.quote(file)) for part, file in files)
    commands = ["sha256sum -c SHA256SUMS", *scripts, "cl33 audit --bundle . --trust-code"]
    blocks += [Heading("Checking them"), Paragraph(CHECKING), _where_to_get_cl33()]
    has_script = {row.part for row in scripted}
    coverage = [
        (f"{part}: {STATEMENTS[part]}", "a script, and " * (part in has_script) + "the audit")
        for part in parts
    ]
    coverage += [(one.claim, f"nothing here: {one.reason}") for one in ledger.coverage.values()]
    blocks += [Code("\n".join(commands), "sh"), Heading("Coverage")]
    blocks += [Table(("Claim", "Checked by"), coverage)]
    return f"---\n{_front_matter(notes)}\n---\n\n{to_markdown(blocks, top=1)}"
