"""Every example, snippet and docstring runs."""

import doctest
import importlib.util
import pkgutil
import re
import runpy
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

import jaxols

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [module.name for module in pkgutil.walk_packages(jaxols.__path__, "jaxols.")]
if not importlib.util.find_spec("jax_triton"):
    MODULES = [name for name in MODULES if not name.startswith("jaxols._ops.gpu.")]


def extract_snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def default_environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
    jax.config.update("jax_enable_x64", False)
    plt.close("all")


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.stem)
def test_example_runs(script, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", [str(script), *["tiny"] * (script.stem == "probe_layers")])
    runpy.run_path(str(script), run_name="__main__")
    assert capfd.readouterr().out


@pytest.mark.parametrize("page", list(filter(extract_snippets, PAGES)), ids=lambda p: p.stem)
def test_snippets_run_and_their_results_are_ok(page, capfd):
    """Every result bound to a variable must be `OK`, and every `print` must produce output."""
    namespace = {"__name__": "__main__"}
    for code in extract_snippets(page):
        exec(compile(code, page.name, "exec"), namespace)
        output = capfd.readouterr().out
        assert bool(output) == bool(re.search(r"^\s*print\(", code, re.MULTILINE)), code
        assert not re.search(r"\b(nan|inf)\b", output), output
    results = [value for value in namespace.values() if hasattr(type(value), "check")]
    assert results or "print(" in "".join(extract_snippets(page))
    for result in results:
        assert result.check() is result


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_doctests_pass():
    # Stored classes set `__module__` to a public module, so a search by module would skip them.
    runner, finder, seen_docstrings = doctest.DocTestRunner(), doctest.DocTestFinder(), set()
    for module in map(importlib.import_module, ["jaxols", *MODULES]):
        members = [getattr(module, name) for name in getattr(module, "__all__", vars(module))]
        for member in [module, *members]:
            if member is module or str(getattr(member, "__module__", "")).startswith("jaxols"):
                for test in finder.find(member, getattr(member, "__name__", "value")):
                    if test.docstring not in seen_docstrings:
                        seen_docstrings.add(test.docstring)
                        runner.run(test)
    assert runner.tries > 50 and not runner.failures
