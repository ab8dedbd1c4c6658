"""Compiles the methods and properties of a result, which are computed on demand."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from .._arrays import standard_promotion
from .._execution.jit_cache import cached_jit
from .._execution.sharding import run_on_mesh
from .alignment import replace_names


def compile_method(function: Callable) -> Callable:
    """Compile a function of arrays, so that an eager call is one dispatch."""

    @cached_jit()
    @standard_promotion()
    @functools.wraps(function)
    def run_compiled(*args: Any) -> Any:
        return run_on_mesh(lambda _, *args: function(*args), *args)

    return functools.wraps(function)(lambda *args: run_compiled(*replace_names(args)))


def map_over_status_axes(status: Array, function: Callable) -> Callable:
    """Return `function` with one `vmap` for each axis of `status`, a result's batch axes."""
    for _ in range(status.ndim):
        function = jax.vmap(function)
    return function
