import json
import re
import shutil
import subprocess
import sys
import xml.etree.ElementTree as xml
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from markdown_it import MarkdownIt

from tests.support import ROOT, arrays_of, audit, cl33, ledger_of

HOSTILE = "<script>alert(1)</script>|[a](http://x) $\\frac$ @me \x1b[31m"


@pytest.fixture(scope="module")
def rendered(tiny, tmp_path_factory):
    """A run whose source name, decoded text and script output are all markup."""
    out = tmp_path_factory.mktemp("rendered")
    folder = shutil.copytree(tiny, out / "home" / "someone" / "tiny")
    with arrays_of(folder / "heldout.npz") as arrays:
        arrays["sources"] = np.array([HOSTILE, "beta", "gamma"])
    (folder / "ledger.toml").unlink()
    assert cl33("freeze", folder).code == 0
    result = audit(folder, "-v", "--studies", f"--junitxml={out / 'junit.xml'}")
    report = result.report | {"witness": {"script": HOSTILE + "x" * 400}}
    report["passage"]["spellings"] = dict.fromkeys(range(67), "</p><img src=x>")
    (out / "report.json").write_text(json.dumps(report))
    cl33(
        "report", out / "report.json", "--claims-md", out / "t.md", "--claims-html", out / "p.html"
    )
    return out, result


def test_names_stay_text_everywhere(rendered):
    out, result = rendered
    assert "\x1b" not in result.out and "<script>" in result.out
    assert len(list(xml.parse(out / "junit.xml").iter("testcase"))) > 50
    markdown = (out / "t.md").read_text("utf-8")
    shown = MarkdownIt("commonmark").enable("table").render(markdown)
    assert "<script" not in shown and "<a " not in shown and "&lt;script&gt;" in shown
    assert "@me" not in re.sub(r"(?s)<code>.*?</code>", "", shown)
    for section in markdown.split("<details><summary>"):
        lines = [line for line in section.splitlines() if line.startswith("|")]
        bars = {line.replace("\\|", "").count("|") for line in lines}
        assert len(bars) <= 1
    assert markdown.count("\n|") > 50


def test_the_receipt_fits_its_published_schema_and_names_no_folder(rendered):
    out, result = rendered
    schema = json.loads((ROOT / "docs" / "report.schema.json").read_text("utf-8"))
    assert schema == cl33("report", "--schema").json
    jsonschema.validate(result.report, schema)
    text = json.dumps(result.report)
    assert "someone" not in text and str(out) not in text and f"{Path.home()}/" not in text
    assert result.report["command"].startswith("cl33 audit --bundle")
    assert len(result.report["bundle"]["files"]["lm.pt"]) == 64
    assert result.report["environment"]["float32_matmul_precision"] == "highest"


def test_the_training_controls_are_shown_as_recorded_and_are_no_rows(rendered):
    out, result = rendered
    for text in (
        result.out,
        (out / "t.md").read_text("utf-8"),
        (out / "p.html").read_text("utf-8"),
    ):
        shown = text.partition("recorded at small scale, not measured in this run")[2]
        assert "R2, identity scan" in shown and "range of 3 seeds" in shown
        assert "For scale, recorded earlier" in text or text.startswith("## ")
    assert result.out.count("To settle it: ") == len(result.report["coverage"]) > 10
    assert not any("R2" in row for row in result.rows)


def test_the_page_has_plots_without_the_studies_and_spells_no_unknown_tokens(tiny, tmp_path):
    result = audit(tiny, "-m", "core", f"--claims-html={tmp_path / 'p.html'}")
    page = (tmp_path / "p.html").read_text("utf-8")
    assert page.count("<svg") == 2 and "For scale" not in page
    assert "these are token ids" in page and not result.report["passage"]["spellings"]


def test_a_receipt_renders_again_without_torch(rendered):
    out, result = rendered
    program = (
        "import sys\nfrom cl33.cli import main\ntry: main(sys.argv[1:])\n"
        "finally: assert 'torch' not in sys.modules"
    )
    arguments = ["report", out / "report.json", "-v", "--claims-html", out / "again.html"]
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], cwd=ROOT, capture_output=True
    )
    assert done.returncode == 0
    assert all(
        part in result.out for part in done.stdout.decode().split("\n\n") if "xxx" not in part
    )
    assert (out / "again.html").read_bytes() == (out / "p.html").read_bytes()


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.mark.parametrize(("width", "media"), [(340, "screen"), (1200, "screen"), (720, "print")])
def test_the_page_in_a_browser(rendered, browser, width, media):
    url = (rendered[0] / "p.html").as_uri()
    page, events = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    page.on("request", lambda request: request.url == url or events.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, events.append)
    page.emulate_media(media=media)
    page.goto(url)
    assert not events and page.locator("script, img, a").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("figure svg").count() == 7 and page.locator(".miss").count() > 0
    assert "<script>alert(1)</script>" in page.text_content("details >> nth=1")
    assert page.locator(".badge").first.bounding_box()["y"] < 400
    first_claim = page.locator("details").first
    assert "Claim 1" in first_claim.inner_text() and first_claim.locator("svg").count() == 2
    assert page.get_by_text(rendered[1].report["bundle"]["files"]["lm.pt"]).first.is_visible()
    heights = page.eval_on_selector_all("td", "cells => cells.map(one => one.offsetHeight)")
    assert max(heights) < 160  # No cell is squeezed into a narrow column.
    assert "says nothing about the paper's weights" in page.inner_text("body > p >> nth=0")
    page.close()


def test_a_report_names_the_paper_of_its_ledger_and_heads_no_page_with_another(mine, tmp_path):
    def rendered():
        outputs = (f"--claims-html={tmp_path / 'p.html'}", f"--claims-md={tmp_path / 'r.md'}")
        result = audit(mine, "--device=cpu", "-k", "swap", *outputs)
        return result, *((tmp_path / name).read_text("utf-8") for name in ("p.html", "r.md"))

    result, page, _ = rendered()
    assert "says nothing about the paper's" in result.out and "those that G. Sutherland" in page
    with ledger_of(mine) as ledger:
        ledger["paper"] = {"title": "My <b>Paper", "author": "A. Author"}
    result, *texts = rendered()
    assert "Paper: A. Author, My <b>Paper." in result.out and not result.report["coverage"]
    assert all("says nothing" not in text for text in (result.out, *texts))
    assert all("My &lt;b&gt;Paper" in text and "Sutherland" not in text for text in texts)


def test_the_markdown_opens_with_about_30_lines_and_folds_the_rest(rendered):
    opening, _, rest = (rendered[0] / "t.md").read_text("utf-8").partition("<details>")
    assert len([line for line in opening.splitlines() if line]) <= 32
    assert "Claim 1" in opening and "To repeat the run" in opening
    assert re.fullmatch(r"(<details>((?!<details>).)*</details>\s*)+", "<details>" + rest, re.S)


def test_the_listing_and_the_audit_give_one_allowance(tiny):
    listed, audited = cl33("claims", "--bundle", tiny), audit(tiny, "-v", "-k", "native")
    row = audited.rows["native"]
    assert all(f"{row['low']:.7g} to {row['high']:.7g}" in one.out for one in (listed, audited))
