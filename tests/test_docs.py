"""The docs' Python blocks run, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lowp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def program(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=lambda page: page.name)
def test_a_pages_code_runs_in_order(page, tmp_path):
    if "import torch" in program(page):
        pytest.importorskip("torch")
    if page.name == "gpu.md" and os.environ.get("LOWP_REQUIRE_GPU") != "1":
        pytest.importorskip("wgpu")
        if not lowp.gpu.adapters():
            pytest.skip("no GPU adapter")
    script = tmp_path / "page.py"
    script.write_text(program(page), "utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    without_code = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_code):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
