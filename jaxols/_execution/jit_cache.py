"""`jax.jit` with a bounded cache, used by every function whose shapes depend on user input.

Each compiled kernel holds memory maps, and `jax.jit` retains its programs until the process reaches
Linux's limit on memory maps.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

# Appended to each program's name, so that tests can detect programs that bypass the cache.
NAME_SUFFIX = "_cached"


def cached_jit(capacity: int = 32, static_argnums: Any = ()) -> Callable[[Callable], Callable]:
    """Compile a function of positional arguments, and keep its `capacity` most recent programs."""
    static_indices = (static_argnums,) if isinstance(static_argnums, int) else static_argnums

    def decorate(function: Callable) -> Callable:
        @functools.lru_cache(capacity)
        def get_program(static_args: tuple, *_signature: Any) -> Callable:
            # JAX ties a program's lifetime to its function, so each signature gets a new function.
            def run(structure: Any, *leaves: Any) -> Any:
                args = structure.unflatten(leaves)
                for index, value in zip(static_indices, static_args, strict=True):
                    args[index] = value
                return function(*args)

            run.__name__ = function.__name__ + NAME_SUFFIX
            return jax.jit(run, static_argnums=0)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            dynamic_args = [None if i in static_indices else a for i, a in enumerate(args)]
            leaves, structure = jax.tree.flatten(dynamic_args)
            types = [(getattr(a, "shape", ()), getattr(a, "dtype", None)) for a in leaves]
            program = get_program(tuple(args[i] for i in static_indices), structure, *types)
            return program(structure, *leaves)

        return call

    return decorate


def reshape(array: Any, shape: tuple[int, ...]) -> Any:
    """Return `array.reshape(shape)`, compiled through the bounded cache for a JAX array."""
    return _reshape(array, shape) if isinstance(array, jax.Array) else array.reshape(shape)


@cached_jit(static_argnums=1)
def _reshape(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return array.reshape(shape)
