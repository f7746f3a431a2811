"""Writes a report as JSON, and reads one of any release."""

import json
import re
from pathlib import Path

from cl33.bundle.files import read_text, validate, write_text
from cl33.errors import AuditError
from cl33.report.schema import Report
from cl33.report.upgrade import upgraded

FORMAT = 1
MAX_REPORT_BYTES = 256 << 20


def write_report(report: Report, path: Path) -> None:
    text = json.dumps(report.model_dump(mode="json"), indent=1, ensure_ascii=False, allow_nan=False)
    # A list of sums takes one line, and not one for each row.
    text = re.sub(r'"(sums|counts)": \[\n[^\]]*', lambda found: "".join(found[0].split()), text)
    if len(text.encode()) >= MAX_REPORT_BYTES:
        raise AuditError(f"{path}: the report is over {MAX_REPORT_BYTES:,} bytes; select less")
    write_text(path, text + "\n")


def read_report(path: Path) -> Report:
    """A stored summary is never believed, so the report comes back without one."""
    try:
        data = json.loads(read_text(path, MAX_REPORT_BYTES))
    except (ValueError, RecursionError) as error:
        raise AuditError(f"{path}: not a whole JSON report; cut off, perhaps ({error})") from error
    found = data.get("format") if isinstance(data, dict) else None
    if type(found) is not int:
        raise AuditError(f"{path}: not a cl33 report: it has no format number")
    if found != FORMAT:
        raise AuditError(f"{path}: format {found}: this cl33 reads format {FORMAT}; upgrade it")
    report = validate(Report, data | {"summary": []}, path)
    return report if "needs" in data else upgraded(report)
