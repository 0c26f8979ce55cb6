"""The layers, and the rules that keep one path through them."""

import ast
import graphlib
import re

import pytest

import a3c_trader
from a3c_trader.commands.modes import HANDLERS
from a3c_trader.pipelines import PIPELINES
from a3c_trader.settings.modes import MODES
from a3c_trader.settings.scopes import PORTFOLIO, SINGLE
from tests.helpers import ROOT

LAYERS = (
    "account console migrations plotting processes serialization settings shared_arrays startup "
    "threads translations utils",
    "data",
    "agents backtesting environment evaluation learner networks preprocessing tasks training",
    "brokers commands experiments paper pipelines report",
    "api desktop main",
)
LAYER_INDICES = {name: index for index, layer in enumerate(LAYERS) for name in layer.split()}
MODEL_PREDICT_IMPORT = "training.model", "api"


def get_module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(part for part in parts if part not in ("a3c_trader", "__init__"))


PATHS = [*ROOT.glob("*.py"), *ROOT.glob("a3c_trader/**/*.py")]
# The package's own __init__ only forwards to `api`, lazily.
SOURCES = {
    name: path.read_text(encoding="utf-8") for path in PATHS if (name := get_module_name(path))
}


def list_imports(source):
    """Return the project's modules that `source` imports anywhere, in functions too."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                is_module = submodule.removeprefix("a3c_trader.") in SOURCES
                names.append(submodule if is_module else node.module)
    names += re.findall(r'import_module\("([\w.]+)"\)', source)
    return {name.removeprefix("a3c_trader.") for name in names if name.startswith("a3c_trader.")}


@pytest.fixture(scope="module")
def imports():
    graph = {name: list_imports(source) for name, source in SOURCES.items()}
    importer, imported = MODEL_PREDICT_IMPORT
    graph[importer].remove(imported)
    return graph


def get_layer_index(module):
    return LAYER_INDICES[module.partition(".")[0]]


def test_imports_inside_functions_are_found():
    source = "def load():\n    from a3c_trader.report import plots\n    import a3c_trader.api"
    assert list_imports(source) == {"report.plots", "api"}


def test_no_import_points_to_a_higher_layer(imports):
    upward = [
        (importer, imported)
        for importer, modules in imports.items()
        for imported in modules
        if get_layer_index(imported) > get_layer_index(importer)
    ]
    assert not upward


def test_imports_have_no_cycle(imports):
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(SOURCES)


def test_the_portfolio_flag_is_read_in_one_module():
    pattern = r"""(universe|settings)\.portfolio\b(?! import)|(get\(|\[)["']portfolio["']"""
    readers = [name for name, source in SOURCES.items() if re.search(pattern, source)]
    assert not readers
    assert set(PIPELINES) == {SINGLE, PORTFOLIO}


def test_no_module_shadows_a_public_function():
    assert not set(a3c_trader.__all__) & set(SOURCES)


def test_every_mode_has_a_handler():
    assert set(MODES) - set(HANDLERS) == {"paper", "trade", "compare", "gui"}
    assert set(HANDLERS) <= set(MODES)


def test_only_the_migration_module_knows_old_formats():
    pattern = r"(?i)format.[12]\b|retired_settings"
    assert [name for name, source in SOURCES.items() if re.search(pattern, source)] == [
        "migrations"
    ]
