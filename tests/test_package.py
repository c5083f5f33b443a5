"""The package as a whole: its layers, its import, and its wheel."""

import ast
import collections
import graphlib
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"runtime"},
    {"primitives"},
    {"tiling", "quant", "epilogues", "compiler"},
    {"kda", "gemm", "conv", "short_conv", "norms", "activations"},
    {"vocoder", "moe"},
    {"integrations"},
    {"__init__"},
    {"bench"},
    {"selfcheck"},
    {"cli"},
    {"__main__"},
]
"""From the bottom up."""


def python(*args, **options):
    done = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def source_modules():
    """Each module's syntax tree, by its dotted name."""
    paths = {path: path.relative_to(ROOT / "src").with_suffix("") for path in (ROOT / "src").rglob("*.py")}
    return {".".join(x.parts).removesuffix(".__init__"): ast.parse(p.read_text()) for p, x in paths.items()}


def import_graph():
    """The modules that each one imports, at its top or inside a function."""
    modules = source_modules()

    def imported(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (x.name for x in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{x.name}" for x in node.names)
                yield from (name if name in modules else node.module for name in names)

    return {name: set(imported(tree)) & modules.keys() for name, tree in modules.items()}


def part_of(module):
    return f"{module}.__init__".split(".")[1]


def test_imports_point_downwards():
    height = {part: level for level, parts in enumerate(LAYERS) for part in parts}
    for module, imports in import_graph().items():
        for part in map(part_of, imports):
            assert part == part_of(module) or height[part] < height[part_of(module)], f"{module}: {part}"


def test_no_imports_form_a_circle():
    graph = import_graph()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_no_op_imports_the_compiler_passes():
    users = {part_of(x) for x, imports in import_graph().items() if "compiler" in map(part_of, imports)}
    assert users == {"compiler", "__init__", "bench"}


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


def test_no_two_classes_share_a_name():
    nodes = (node for tree in source_modules().values() for node in ast.walk(tree))
    names = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_only_compat_uses_private_parts_of_pytorch():
    private = re.compile(
        r"\b(torch|dist|forward_ad)(\.\w+)*(\.| import )_[a-zA-Z]|\._(forward|backward)_\w*hooks"
    )
    users = {name for name, tree in source_modules().items() if private.search(ast.unparse(tree))}
    assert users == {"tilewright.runtime.compat", "tilewright.bench.peers"}  # there, a peer's own op
