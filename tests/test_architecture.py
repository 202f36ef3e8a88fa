"""Imports run one way, and the core stays small."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "jaxboost"

# Each part imports only from those before it.
LAYERS = [
    *("checks", "forking", "jax_compat", "links", "kernels", "core", "data", "model", "errors"),
    *("losses", "objectives", "methods", "distributed", "training", "tools"),
]


def module_name(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


def imports():
    """For each module, the package's modules that it imports anywhere, also for types alone."""
    paths = {module_name(path): path for path in PACKAGE.rglob("*.py")}
    del paths["__init__"]
    graph = {}
    for name, path in paths.items():
        graph[name] = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxboost"):
                base = node.module.removeprefix("jaxboost").removeprefix(".")
                for alias in node.names:
                    submodule = f"{base}.{alias.name}".removeprefix(".")
                    graph[name].add(submodule if submodule in paths else base)
    return graph


def test_imports_have_no_cycle():
    graph = imports()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_imports_run_one_way():
    def layer(module):
        return LAYERS.index(module.split(".")[0])

    edges = [(module, other) for module, others in imports().items() for other in others]
    assert [edge for edge in edges if layer(edge[0]) < layer(edge[1])] == []


def test_the_core_imports_only_the_kernels_and_can_be_read_in_an_hour():
    core = {name: others for name, others in imports().items() if name.startswith("core")}
    assert {other.split(".")[0] for others in core.values() for other in others} == {
        "core",
        "kernels",
    }
    files = [*(PACKAGE / "core").glob("*.py"), PACKAGE / "methods" / "textbook.py"]
    assert sum(len(path.read_text("utf-8").splitlines()) for path in files) < 1500


def test_a_plain_fit_imports_nothing_of_distributed():
    program = (
        "import sys, jaxboost as jb;"
        "jb.fit(jb.losses.squared(), [[0], [1]], [0, 1], n_estimators=1);"
        "print([name for name in sys.modules if name.startswith('jaxboost.distributed')])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
