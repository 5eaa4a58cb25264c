"""Runs every Python example in the manual, a page at a time, and checks its links."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# DirectRunner downloads Prism where it can. This points it at a binary, or at nothing.
PRELUDE = """
import logging
from apache_beam.runners.portability.prism_runner import PrismJobServer
PrismJobServer._resolve_source_path = lambda self: {prism!r}
logging.basicConfig(level=logging.INFO, force=True)
"""
# Prism's own words: Beam frames them differently from one Python version to another.
RAN_ON_PRISM = "pipeline done!"
FELL_BACK = "Falling back"


def examples(page):
    """A block that needs a server says so, and the tests of that server run it."""
    blocks = re.findall(
        r"(<!-- needs: \w+ -->\s*)?^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
    )
    return "\n".join(code for needs, code in blocks if not needs)


def run(page, folder, prism):
    (folder / "page.py").write_text(PRELUDE.format(prism=prism) + examples(page))
    done = subprocess.run([sys.executable, "page.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_without_prism(page, tmp_path):
    log = run(page, tmp_path, str(tmp_path / "absent"))
    assert RAN_ON_PRISM not in log
    assert FELL_BACK in log or page != PAGES[0]


def test_the_readme_with_prism(tmp_path, prism):
    log = run(PAGES[0], tmp_path, prism)
    assert RAN_ON_PRISM in log
    assert FELL_BACK not in log


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
