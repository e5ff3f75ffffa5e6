"""The page, in headless Chromium with no network."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from octavo.report.decisions import Report

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    *("--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1400,1000"),
    *("--enable-logging=stderr", "--dump-dom"),
    *["--no-sandbox"] * (os.geteuid() == 0),  # It refuses to start as root without this.
]

# Holds the notebook's frame, less its sandbox, so that a script outside it may look in and click.
VISITOR = """<!doctype html><meta charset="utf-8">{frame}<pre id="seen"></pre><script>
onload = () => {{
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  const names = (query = "#layers .name") => all(query).map((x) => x.textContent);
  const click = (heading) => all("th button").find((x) => x.textContent === heading).click();
  const isInside = (dot) => {{
    const a = dot.getBoundingClientRect(), b = dot.closest("svg").getBoundingClientRect();
    const across = a.left > b.left && a.right < b.right;
    return a.width > 0 && across && a.top > b.top && a.bottom < b.bottom;
  }};
  const seen = {{
    title: page.title, heading: names("h1"), names: names(), notes: names("li"),
    row: names("#layers tbody tr:nth-child(2) td"),
    tags: [...new Set(all("*").map((x) => x.localName))], scripts: page.scripts.length,
    links: all("[src], [href]").length,
    requests: frames[0].performance.getEntriesByType("resource").length,
    dots: all("svg").map((plot) => [...plot.querySelectorAll(".dot")].map(isInside)),
    bars: all("td .bar").map((x) => x.offsetWidth > 0 && x.offsetHeight > 0),
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  }};
  click("K"); seen.deepest = names();
  click("K"); seen.shallowest = names();
  click("SQNR dB"); seen.cleanest = names();
  all('svg[aria-label="Error against depth"] .dot')[1].dispatchEvent(new MouseEvent("click"));
  seen.picked = names("tr.picked .name");
  document.getElementById("seen").textContent = JSON.stringify(seen);
}};
</script>"""


@pytest.fixture
def browse(tmp_path):
    """The document after it has loaded. Any message in the browser's console fails the test."""
    if CHROMIUM is None and not os.environ.get("OCTAVO_REQUIRE_CHROMIUM"):
        pytest.skip("Chromium is not on PATH, so the page is not tested in a browser")

    def browse(page):
        (path := tmp_path / "page.html").write_text(page, "utf-8")
        command = [CHROMIUM, *FLAGS, f"--user-data-dir={tmp_path / 'browser'}", path.as_uri()]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)
        assert done.returncode == 0, done.stderr
        assert [line for line in done.stderr.splitlines() if ":CONSOLE" in line] == []
        return done.stdout

    return browse


def test_the_page_draws_sorts_and_keeps_names_as_text(hostile, hostile_names, browse):
    frame = hostile._repr_html_()
    assert ' sandbox="allow-scripts" ' in frame
    document = browse(VISITOR.format(frame=frame.replace(' sandbox="allow-scripts"', "")))
    seen = json.loads(html.unescape(re.search(r'<pre id="seen">(.*?)</pre>', document)[1]))

    names = [name.replace("\x1b", "\\x1b") for name in hostile_names]
    assert seen["names"] == names
    assert (seen["heading"], seen["title"]) == ([hostile.model], f"{hostile.model}: Octavo profile")
    assert "<b>note</b>" in seen["notes"]
    assert (seen["scripts"], seen["links"], seen["requests"]) == (1, 0, 0)
    assert "img" not in seen["tags"]

    assert seen["row"][2:7] == ["int8", "30.2", "48", "64", "16"]
    assert float(seen["row"][7]) == pytest.approx(1e6 * hostile.layers[1].seconds, rel=0.01)
    assert seen["dots"] == [[True] * 4, [True] * 3]  # An infinite SQNR has no place in a plot.
    assert (seen["bars"], seen["overflows"]) == ([True] * 4, False)

    assert (seen["deepest"], seen["shallowest"]) == (names[::-1], names)
    assert seen["cleanest"] == [names[index] for index in (2, 0, 3, 1)]
    assert seen["picked"] == ["=1+1"]


def test_the_saved_page_opens_by_itself_with_no_report(hostile, browse):
    document = browse(replace(hostile, report=Report()).to_html())
    assert '<span class="name">&lt;script&gt;</span>' in document
    assert "No layer's error was measured" in document
    assert not re.search(r"https?:|url\(|@import", document)


def test_advice_and_reasons_are_said_once_and_rows_give_the_number(hostile, browse):
    advice, seconds = ("Rare.", "Common.", "Common.", ""), (1.0, 2.0, 3.0, 4.0)
    layers = tuple(
        replace(layer, advice=text, seconds=time, reason="it is so.")
        for layer, text, time in zip(hostile.layers, advice, seconds, strict=True)
    )
    document = browse(replace(hostile, layers=layers).to_html())
    shown = re.sub(r' title="[^"]*"', "", document)
    assert [shown.count(text) for text in ("Common.", "Rare.", "it is so.")] == [1, 1, 1]
    assert shown.index("Common.") < shown.index("Rare.")
    assert re.findall(r'class="hint">advice (\d+)<', shown) == ["2", "1", "1"]
