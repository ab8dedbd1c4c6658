"""Wrappers of `lax`'s loops and branches that pass the type checks of `shard_map`.

Inside `shard_map`, a constant and a device-varying value have different types, but `lax` requires
one type for a carry in all iterations, and for the results of all branches.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from .sharding import get_varying_axes, to_varying


def _make_varying_cast[T](inputs: Any, *results: Callable[[], Any]) -> Callable[[T], T]:
    """Return a cast to varying over every axis on which `inputs` or any `results()` vary.

    The `results` are traced only inside `shard_map`.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return lambda tree: tree
    axes = get_varying_axes(inputs)

    def record_axes(result: Callable[[], Any]) -> None:
        axes.update(get_varying_axes(result()))

    for result in results:
        jax.eval_shape(lambda result=result: record_axes(result))
    return lambda tree: to_varying(tree, axes)


def while_loop[T](unfinished: Callable[[T], Any], step: Callable[[T], T], start: T) -> T:
    cast = _make_varying_cast(start, lambda: (unfinished(start), step(start)))
    return lax.while_loop(unfinished, lambda carry: cast(step(carry)), cast(start))


def fori_loop[T](first: Any, end: Any, step: Callable[[Any, T], T], start: T, **options: Any) -> T:
    cast = _make_varying_cast((first, end, start), lambda: step(first, start))
    return lax.fori_loop(first, end, lambda i, carry: cast(step(i, carry)), cast(start), **options)


def scan[T](
    step: Callable[[T, Any], tuple[T, Any]], start: T, inputs: Any, **options: Any
) -> tuple:
    cast = _make_varying_cast(
        (start, inputs), lambda: step(start, jax.tree.map(_make_example_entry, inputs))
    )

    def advance(carry: T, entry: Any) -> tuple[T, Any]:
        carry, output = step(carry, entry)
        return cast(carry), output

    return lax.scan(advance, cast(start), inputs, **options)


def _make_example_entry(stack: Any) -> Any:
    return stack[0] if len(stack) else stack.sum(0, stack.dtype)


def unify_branch_types[T](
    branches: Sequence[Callable[..., T]], *args: Any
) -> list[Callable[..., T]]:
    """Wrap `branches` so that their results on `args` have the same type."""
    cast = _make_varying_cast(args, *(lambda branch=branch: branch(*args) for branch in branches))  # type: ignore[misc]
    return [lambda *args, branch=branch: cast(branch(*args)) for branch in branches]


def cond[T](flag: Any, if_true: Callable[..., T], if_false: Callable[..., T], *args: Any) -> T:
    if_true, if_false = unify_branch_types([if_true, if_false], *args)
    return lax.cond(flag, if_true, if_false, *args)


def switch[T](index: Any, branches: Sequence[Callable[..., T]], *args: Any) -> T:
    return lax.switch(index, unify_branch_types(branches, *args), *args)
