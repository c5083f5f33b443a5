"""The package as a whole: its layers, its import, and its wheel."""

import ast
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"runtime"},
    {"tiling", "quant", "epilogues", "compiler"},
    {"kda", "gemm", "conv", "activations"},
    {"vocoder"},
    {"integrations"},
    {"__init__"},
    {"bench"},
    {"checks"},
    {"cli"},
    {"__main__"},
]
"""From the bottom up."""


def python(*args, **options):
    done = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else [x.name for x in node.names]
            yield from (f"{name}.__init__".split(".")[1] for name in modules if name.startswith("tilewright"))


def test_imports_point_downwards():
    height = {part: level for level, parts in enumerate(LAYERS) for part in parts}
    package = ROOT / "src/tilewright"
    for path in package.rglob("*.py"):
        own = path.relative_to(package).with_suffix("").parts[0]
        for part in imported_parts(path):
            assert part == own or height[part] < height[own], f"{path} imports {part}"


def test_importing_touches_neither_cuda_nor_a_host():
    hosts = "{'fla', 'transformers', 'sglang', 'vllm', 'triton'}"
    script = f"import sys, torch, tilewright; print(torch.cuda.is_initialized(), {hosts} & set(sys.modules))"
    assert python("-c", script) == "False set()\n"


def test_the_demo_runs_without_triton():
    script = (
        "import sys; sys.modules['triton'] = None; from tilewright.cli import main; sys.exit(main(['demo']))"
    )
    assert "backend  torch" in python("-c", script, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


def test_the_wheel_holds_every_file_and_runs_outside_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    sources = {path.relative_to(ROOT / "src") for path in (ROOT / "src").rglob("*.py")}
    assert all((tmp_path / path).exists() for path in (*sources, "tilewright/py.typed"))
    script = "import tilewright.cli as cli; print(cli.__file__); cli.main(['info'])"
    printed = python("-c", script, cwd=tmp_path)
    assert printed.startswith(str(tmp_path))
    assert "KDA backends" in printed
