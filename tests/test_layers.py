"""Imports between the packages point one way."""

import ast
from graphlib import TopologicalSorter

import pytest
from conftest import ROOT

LAYERS = [
    *("errors", "utils", "notices", "config", "io", "datasets", "neighbors", "preprocessing", "models"),
    *("forecasting", "scoring", "inference", "model_selection", "preparation", "inspection", "report"),
    *("evaluation", "saved_model", "snakemake_support", "estimators", "tuning", "check", "cli"),
]
# It validates names against the registries of metrics, scalings, weights, models and scores.
REGISTRY_VALIDATOR = "config.grid"
# Prefixes of module names. A change to a presentation module reruns only the figures and the report.
PRESENTATION_MODULES = tuple(
    f"report.{name}" for name in ("plots", "style", "drawing", "page", "methods", "provenance", "comparison")
)
RESULT_MODULES = ("inspection", "report.summarize", "report.summary_format", "report.explanations")


@pytest.fixture(scope="module")
def import_graph():
    """The modules that each module imports, including lazily."""
    package = ROOT / "src/knnpipe"
    paths = {
        ".".join(path.relative_to(package).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package.rglob("*.py")
    }
    graph = {module: set() for module in paths if module != "__init__"}
    for module, dependencies in graph.items():
        for node in ast.walk(ast.parse(paths[module].read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("knnpipe."):
                parent = node.module.removeprefix("knnpipe.")
                names = (f"{parent}.{alias.name}" for alias in node.names)
                dependencies.update(name if name in paths else parent for name in names)
    return graph


def get_layer_index(module):
    return LAYERS.index(module.partition(".")[0])


def test_no_package_imports_from_later_layer(import_graph):
    violations = {
        (module, dependency)
        for module, dependencies in import_graph.items()
        for dependency in dependencies
        if module != REGISTRY_VALIDATOR and get_layer_index(module) < get_layer_index(dependency)
    }
    assert violations == set()


def test_result_modules_import_no_presentation_module(import_graph):
    reachable = {module for module in import_graph if module.startswith(RESULT_MODULES)}
    while dependencies := set().union(*(import_graph[module] for module in reachable)) - reachable:
        reachable |= dependencies
    assert "report.conclusion" in reachable
    assert {module for module in reachable if module.startswith(PRESENTATION_MODULES)} == set()


def test_import_graph_is_acyclic(import_graph):
    assert len(list(TopologicalSorter(import_graph).static_order())) > 100
