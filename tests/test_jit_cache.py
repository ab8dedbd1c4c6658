"""The number of loaded programs is bounded, whatever shapes users pass."""

import ast
import gc
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxols
from jaxols._execution.jit_cache import NAME_SUFFIX, cached_jit

pytestmark = pytest.mark.slow

ROOT = Path(jaxols.__file__).parent


def test_only_the_programs_of_recent_signatures_stay_loaded():
    sum_powers = cached_jit(2, static_argnums=1)(lambda arrays, power: (arrays[1] ** power).sum())
    client = jax.devices()[0].client
    initial = client.live_executables()
    for n, power in (1, 1), (2, 1), (3, 1), (3, 2), (3, 3):
        assert sum_powers((np.ones(1), np.full(n, 2, np.float32)), power).item() == n * 2**power
    gc.collect()
    assert len([program for program in client.live_executables() if program not in initial]) == 2


def find_top_level_jits(node):
    """Yield the lines of `jax.jit` outside function bodies, whose programs would never be freed."""
    if isinstance(node, ast.Attribute) and ast.unparse(node) == "jax.jit":
        yield node.lineno
    is_function = isinstance(node, ast.FunctionDef)
    for child in node.decorator_list if is_function else ast.iter_child_nodes(node):
        yield from find_top_level_jits(child)


def test_no_module_compiles_a_function_with_an_unbounded_cache():
    assert [*find_top_level_jits(ast.parse("class A:\n @jax.jit\n def f(): jax.jit"))] == [2]
    for path in ROOT.rglob("*.py"):
        assert [*find_top_level_jits(ast.parse(path.read_text()))] == [], path


def test_the_methods_of_results_compile_only_through_the_cache(rng, caplog):
    x, y = (jnp.asarray(np.float32(a)) for a in rng.normal(size=(2, 23)))
    new_x, new_y = (jnp.asarray(np.float32(a)) for a in rng.normal(size=(2, 29)))
    layers = [(np.float32(rng.normal(size=(3, 23, 1))), y)]
    with jax.log_compiles():
        result, moments = jaxols.infer(x, y), jaxols.Moments.of_stream(layers)
        fits = moments.merge(moments).decay(0.5).fit()
        for fit in result.fit, fits, fits[1], fits[:2]:
            fit.predict(new_x), fit.score(new_x, new_y), fit.orthogonality(new_x, new_y)
        result.leverage(new_x), result.predict_interval(new_x), result.cooks_distance(new_x, new_y)
        fits.score(moments), moments.gram(), moments[0].ridge_path([1.0]).best()
        jaxols.squared_error([1.0], new_x, new_y), jaxols.descent_path(new_x, new_y, 2)
    names = re.findall(r"Compiling jit\((.*?)\) with", caplog.text)
    assert len(names) > 20 and [name for name in names if not name.endswith(NAME_SUFFIX)] == []
