"""Writes a release's model card from its ledger, and makes the ledger cite the card's cells."""

import json
import re
import shlex
from importlib import metadata
from pathlib import Path

import jinja2
from huggingface_hub import ModelCard

from cl33 import __version__
from cl33.bundle.files import read_text
from cl33.bundle.ledger import Ledger
from cl33.catalogue import CLAIM_1, CLAIM_2, GRID
from cl33.errors import AuditError, first_line
from cl33.report.render import results
from cl33.report.render.markdown import escaped, table
from cl33.report.schema import STATEMENTS, Row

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


def is_on_card(row: Row) -> bool:
    return row.kind == "measurement" and row.part in (CLAIM_1, CLAIM_2, GRID) and bool(row.expected)


def citation(row: Row) -> str:
    """Returns the `source` that names a figure's cell: the file, section, row and column."""
    return f"{CARD}, {row.part}, {re.sub('[,;]', ' ', row.key)}, Stated"


def _front_matter(notes: Path | None) -> str:
    """The Hub reads a licence only from the card, so the author's keys are kept."""
    try:
        about = ModelCard(read_text(notes) if notes else "---\n{}\n---\n").data
    except Exception as error:  # The YAML parser and the card's checks raise many kinds.
        raise AuditError(f"{notes}: its front matter is not valid: {first_line(error)}") from error
    about.library_name, about.tags = "transformers", [*dict.fromkeys([*(about.tags or []), "cl33"])]
    about.pipeline_tag = about.pipeline_tag or "text-generation"
    return about.to_yaml("\n")


def _requirement() -> str:
    """Returns the git URL that cl33 was installed from, if it was. Credentials are left out."""
    origin = json.loads(metadata.distribution("cl33").read_text("direct_url.json") or "{}")
    if "vcs_info" not in origin or not origin["url"].startswith("https://"):
        return ""
    return f"git+{re.sub('//[^/]*@', '//', origin['url'])}@{origin['vcs_info']['commit_id']}"


def card_text(ledger: Ledger, rows: list[Row], scripted: list[Row], notes: Path | None) -> str:
    """`scripted` are the results that a script recomputes, and `notes` is the author's README."""
    parts: dict[str, list[tuple[str, ...]]] = {}
    for row in sorted(filter(is_on_card, rows), key=lambda row: (row.part, not row.claimed)):
        stated = ledger.rows[row.key].printed or results.against(row, is_papers=False)
        remark = (
            "not met" if row.meets_claim is False else row.verdict * (row.verdict == "inconclusive")
        )
        remark += f": {row.reason}" * bool(remark and row.reason)
        parts.setdefault(row.part, []).append((results.label(row), stated, remark, row.key))
    commands = (
        COMMANDS[row.part].format(shlex.quote(ledger.slices[row.slice or ""].file or ""))
        for row in scripted
    )
    has_script = {row.part for row in scripted}
    coverage = [
        (f"{part}: {STATEMENTS[part]}", "a script, and " * (part in has_script) + "the audit")
        for part in parts
    ]
    coverage += [(one.claim, f"nothing here: {one.reason}") for one in ledger.coverage.values()]

    templates = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    templates.filters["text"] = escaped
    template = Path(__file__).with_name("exported").joinpath(f"{CARD}.jinja").read_text("utf-8")
    return templates.from_string(template).render(
        front_matter=_front_matter(notes),
        version=__version__,
        requirement=_requirement(),
        ledger=ledger,
        has_notes=bool(notes),
        statements=STATEMENTS,
        parts={
            part: table(("Figure", "Stated", "Remark", "Ledger entry"), lines)
            for part, lines in parts.items()
        },
        commands=dict.fromkeys(commands),
        coverage=table(("Claim", "Checked by"), coverage),
    )
