"""Imports within the package point one way, those inside functions included."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A part may import from the rows below its own. The package's own __init__ is "unitfast".
LAYERS = [
    ["__main__"],
    ["cli"],
    ["compare"],
    ["bgyolo"],
    ["integrations"],
    ["unitfast"],
    ["live"],
    ["adapt", "datasets", "frames", "metrics", "ucrt", "video"],
    ["module"],
    ["export"],
    ["ops"],
    ["kernels"],
    ["reference"],
    ["core"],
    ["io"],
]
DEPTHS = {part: depth for depth, row in enumerate(LAYERS) for part in row}


def imported_names(node, package):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        source = resolve_name("." * node.level + (node.module or ""), package)
        return [f"{source}.{alias.name}" for alias in node.names]
    return []


def import_graph(root):
    """For each module under root/unitfast, those among them that it imports."""
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (root / "unitfast").rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        package = ".".join(path.parent.relative_to(root).parts)
        nodes = ast.walk(ast.parse(path.read_bytes()))
        names = [name for node in nodes for name in imported_names(node, package)]
        sources = {name if name in paths else name.rpartition(".")[0] for name in names}
        graph[module] = sources.intersection(paths) - {module}
    return graph


def part(module):
    return module.split(".")[:2][-1]


def upward(graph):
    return [
        (module, source)
        for module, sources in graph.items()
        for source in sources
        if part(source) != part(module) and DEPTHS[part(source)] <= DEPTHS[part(module)]
    ]


@pytest.fixture(scope="module")
def graph():
    return import_graph(ROOT)


def test_every_import_points_down(graph):
    assert {part(module) for module in graph} <= DEPTHS.keys(), "give the new part a row in LAYERS"
    assert upward(graph) == []


def test_there_is_no_cycle(graph):
    assert set(TopologicalSorter(graph).static_order()) == graph.keys()


@pytest.mark.parametrize(
    "statement",
    [
        "import unitfast.cli",
        "from unitfast import cli",
        "from .cli import main",
        "def f():\n from . import cli",
    ],
)
def test_each_form_of_import_is_seen(tmp_path, statement):
    (tmp_path / "unitfast").mkdir()
    (tmp_path / "unitfast/cli.py").write_text("from unitfast import io")
    (tmp_path / "unitfast/io.py").write_text(statement)
    assert upward(import_graph(tmp_path)) == [("unitfast.io", "unitfast.cli")]
