"""Package structure: import layers, lazy loading and documentation of public names."""

import ast
import doctest
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxols

ROOT = Path(jaxols.__file__).parent
# Lowest first, as in docs/architecture.md. A module may import from its own layer or below.
LAYERS = [
    {"_arrays", "_stored", "_exported"},
    {"_execution"},
    {"_linalg", "_ops"},
    {"_model"},
    {"_solvers", "_autodiff"},
    {"_fit", "_penalised"},
    {"_lstsq", "_singular_values", "_inference", "_paths", "_streaming", "_kernel_ridge"},
    {"__init__"},
    {"sklearn", "frame", "plot", "_adapters"},
]


def get_layer(name):
    (index,) = (i for i, names in enumerate(LAYERS) if name in names)
    return index


def iter_imports(path):
    """Yield the top-level modules of jaxols that the file at `path` imports."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = [*package[: len(package) + 1 - node.level], *(node.module or "").split(".")]
            for alias in node.names:
                name = next(part for part in [*base, alias.name] if part)
                yield "__init__" if name in jaxols.__all__ else name


def test_no_module_imports_from_a_higher_layer():
    for path in ROOT.rglob("*.py"):
        importer = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for name in iter_imports(path):
            assert get_layer(name) <= get_layer(importer), f"{path.name} imports {name}"


def find_reads_of_x(source):
    """Return the lines that use the `X` of anything but the user's arguments or column names."""
    owners = re.compile(r"(.*\.)?(data|names|_names|buffer|first)")
    return [
        node.lineno
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and node.attr == "X"
        and not owners.fullmatch(ast.unparse(node.value))
    ]


def test_solvers_and_workflows_read_the_rows_only_through_the_model():
    assert find_reads_of_x("data.X\nself.problem.X") == [2]
    for package in "_solvers", "_autodiff", "_inference", "_paths", "_streaming":
        for path in (ROOT / package).rglob("*.py"):
            assert find_reads_of_x(path.read_text()) == [], path


def test_the_closed_form_and_the_derivative_rule_do_not_import_the_iterative_solvers():
    for path in [*ROOT.glob("_solvers/direct/*.py"), *ROOT.glob("_autodiff/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert "iterative" not in ast.unparse(node), path.name


def test_importing_loads_nothing_that_jax_does_not():
    script = (
        "import sys, jax; before = set(sys.modules); from jaxols import *;"
        "print(*{m.split('.')[0] for m in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(loaded) - {"jax", "numpy"} == {"jaxols"}


def test_names_that_load_on_first_use_are_listed_and_work_inside_a_trace():
    script = (
        "import sys, jax, jaxols; assert 'jaxols._streaming' not in sys.modules;"
        "assert set(jaxols.__all__) <= set(dir(jaxols)) and not hasattr(jaxols, 'ols');"
        "jax.config.update('jax_check_tracer_leaks', True);"
        "jax.jit(lambda a: [getattr(jaxols, name) for name in jaxols.__all__] and a)(1)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_reference_covers_every_public_name():
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    assert [name for name in jaxols.__all__ if f"`{name}" not in reference] == []


@pytest.mark.parametrize("package", ["jaxols", "jaxols.frame", "jaxols.sklearn", "jaxols.plot"])
def test_every_public_name_has_an_example(package):
    module, get_examples = importlib.import_module(package), doctest.DocTestParser().get_examples
    missing = [
        name for name in module.__all__ if not get_examples(getattr(module, name).__doc__ or "")
    ]
    assert missing == []


@pytest.mark.parametrize("package", ["jaxols", "jaxols.frame", "jaxols.sklearn"])
def test_the_source_of_every_public_name_can_be_inspected(package):
    module = importlib.import_module(package)
    for name in module.__all__:
        assert ast.parse(inspect.getsource(getattr(module, name))).body[0].name == name


def test_tracing_does_not_start_a_backend():
    script = """
import jax, jaxols, numpy as np
X, y = np.ones((300, 200), "f4"), np.ones(300, "f4")
def use(X, y):
    moments = jaxols.Moments.of(X, y)
    return jaxols.fit(X, y).score(X, y), moments.fit(), jaxols.infer(X, y), jaxols.fit(X.T, y[:200])
jax.eval_shape(use, X, y), jax.eval_shape(lambda: jaxols.fit(X, y))
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a backend has started.
assert jax.device_count("cpu") == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)
