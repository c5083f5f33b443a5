"""The Python examples in the docs run."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright as tw

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
HOSTS = ("transformers", "peft", "fla", "safetensors", "triton")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_a_pages_examples_run_in_order_and_its_links_lead_somewhere(page, tmp_path):
    for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text()):
        assert (page.parent / target).exists()

    def can_run(example):
        needed = set(re.findall(r"^(?:from|import) (\w+)", example, re.MULTILINE)).intersection(HOSTS)
        return all(map(importlib.util.find_spec, needed))

    if source := "\n".join(filter(can_run, examples(page))):
        (tmp_path / "example.py").write_text(source)
        as_a_user = {"cwd": tmp_path, "env": os.environ | {"TRITON_INTERPRET": "0"}}
        done = subprocess.run([sys.executable, "example.py"], **as_a_user, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_the_api_page_names_all_that_is_public():
    pytest.importorskip("triton")
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    assert {name for x in (tw, tw.tiling, tw.vocoder, tw.compiler) for name in x.__all__} <= words


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_the_files_and_headings_that_a_page_names_exist(page):
    text = page.read_text()
    paths = [path.as_posix() for folder in ("src", "tests") for path in (ROOT / folder).rglob("*.py")]
    for name in re.findall(r"`([\w/]+\.py)`", text):
        assert any(path.endswith(f"/{name}") for path in paths), name
    for target, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", text):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert anchor in {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}, anchor
