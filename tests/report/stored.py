"""Stored reports, edited into the runs that we cannot make here or that would take long."""

import json
from functools import cache

from cl33.bundle.ledger import published_release
from tests.support import ROOT, cl33

UNITS = {"native_ppl": "perplexity", "ops_off_ppl": "perplexity", "ratio": "ratio", "cut": "ratio"}


def released():
    """Our first reference model, which misses the floor of 100×, as release 0.1.0 reported it."""
    return json.loads((ROOT / "tests" / "released" / "report-0.1.0.json").read_text("utf-8"))


@cache
def _published_entries():
    return cl33("claims", "--bundle=published", "--json").json["entries"]


def published():
    """What a whole run would report if the published release met every figure of its ledger."""
    rows = []
    for entry in _published_entries():
        ends = [end for end in (entry["low"], entry["high"]) if end is not None]
        measured = sum(ends) / 2 if len(ends) == 2 else 0 if entry["low"] is None else ends[0] * 1.1
        verdict = "pass" if entry["expected"] else "reported"
        unit = UNITS.get(entry["claim"].partition(".")[2], "number")
        row = {"id": f"{entry['key']}-cpu", "verdict": verdict, "measured": measured, "unit": unit}
        rows.append(entry | row)
    release = published_release()
    bundle = {"name": "published", "ledger": "published", "is_published_release": True}
    bundle |= {"repository": release.repository, "revision": release.revision}
    bundle["files"] = {name: pin.sha256 for name, pin in release.files.items()}
    return released() | {"bundle": bundle, "rows": rows, "left_out": [], "notes": []}


def edited(report, **changes):
    """Each keyword is an entry's key, with a new verdict or a dict of new fields."""
    rows = {row["id"].removesuffix("-cpu"): row for row in report["rows"]}
    for key, change in changes.items():
        rows[key] |= {"verdict": change} if isinstance(change, str) else change
    return report


def without(report, *keys):
    """As if the ledger had no such entries."""
    rows = [row for row in report["rows"] if row["id"].removesuffix("-cpu") not in keys]
    assert len(rows) == len(report["rows"]) - len(keys)
    return report | {"rows": rows}


def shown(report, folder, *arguments):
    """Runs `cl33 report`. The result's `report` is the copy that the command writes."""
    (folder / "in.json").write_text(json.dumps(report), "utf-8")
    result = cl33("report", folder / "in.json", "--claims-json", folder / "out.json", *arguments)
    assert result.code == 0, result.err
    result.report = json.loads((folder / "out.json").read_text("utf-8"))
    return result


def verdicts(result):
    return {one["claim"]: one["verdict"] for one in result.report["summary"]}
