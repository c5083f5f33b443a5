"""The Python examples in the docs run."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
HOSTS = ("transformers", "fla", "safetensors", "triton")


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda x: x.name)
def test_a_pages_examples_run_in_order_and_its_links_lead_somewhere(page, tmp_path):
    for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text()):
        assert (page.parent / target).exists()

    def can_run(example):
        needed = set(re.findall(r"^(?:from|import) (\w+)", example, re.MULTILINE)).intersection(HOSTS)
        return all(map(importlib.util.find_spec, needed))

    if source := "\n".join(filter(can_run, examples(page))):
        (tmp_path / "example.py").write_text(source)
        done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
