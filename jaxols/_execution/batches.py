"""Control flow that stays cheap under `vmap`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from .._arrays import double_precision, select
from . import control
from .tiles import Tiles, choose_tile_length
from .tuning import Tuning, dispatch_by_platform

SYMBOLIC_SIZE_MESSAGE = (
    "{}, but jaxols needs static shapes. Export one function for each size, and pad "
    "smaller data to it: with rows of weight zero, or with more batch elements."
)
_SIMD_WIDTH = 16  # Batch elements per SIMD instruction.
_MIN_VECTORISED_LENGTH = 48  # XLA does not vectorise a loop over fewer elements.


def compute_if_any[T](needed: Array, compute: Callable[[], T], otherwise: Any) -> T:
    """Return `compute()` if `needed`, else `otherwise`.

    Under `vmap`, `compute` runs only if some batch element needs it. A `cond` on a batched
    predicate would run both branches and broadcast every operand.
    """
    return control.cond(
        any_in_batch(needed.any()), lambda: select(needed, compute(), otherwise), lambda: otherwise
    )


@custom_vmap
def any_in_batch(flag: Array) -> Array:
    """Return `flag`, or under `vmap`, whether it is true for any batch element."""
    return flag


@any_in_batch.def_vmap
def _reduce_any_over_batch(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags.any() if batched[0] else flags), False


def run_in_float64[T](function: Callable[..., T]) -> Callable[..., T]:
    """Wrap `function` in `double_precision`, also under `vmap`. The result is not differentiable.

    `vmap` may be applied after tracing, when x64 is off again, and would then truncate the matrix
    products in `function` to float32.
    """
    return dispatch_by_batching(double_precision()(function), function)


def dispatch_by_batching[T](
    unbatched_function: Callable[..., T], element_function: Callable[..., T]
) -> Callable[..., T]:
    """Return a function that calls `unbatched_function`, or `element_function` under `vmap`.

    The two must give the same result. The first should minimise compile time, and the second run
    time.
    """
    function = custom_vmap(unbatched_function)

    @function.def_vmap
    def apply_batching_rule(size: int, batched: list, *args: Any) -> tuple[T, Any]:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
        result = run_in_float64(jax.vmap(element_function, axes))(*args)
        return result, jax.tree.map(lambda _: True, result)

    return function


@custom_vmap
def is_unbatched(like: Array) -> Array:
    """Return whether `like` is not batched by any `vmap`. The result is a constant to XLA."""
    return jnp.array(True)


is_unbatched.def_vmap(lambda size, batched, like: (jnp.array(False), False))


@custom_vmap
def unbatch_if_shared(source: Any, value: Any) -> Any:
    """Return `value`, unbatched if `source` is unbatched. `value` must depend only on `source`."""
    return value


@unbatch_if_shared.def_vmap
def _take_first_if_shared(size: int, batched: Any, source: Any, value: Any) -> tuple[Any, Any]:
    if size == 0 or any(jax.tree.leaves(batched[0])):
        return unbatch_if_shared(source, value), batched[1]
    value = jax.tree.map(lambda a, mapped: a[0] if mapped else a, value, batched[1])
    return unbatch_if_shared(source, value), jax.tree.map(lambda _: False, value)


def while_any[T](unfinished: Callable[[T], Array], step: Callable[[T], T], start: T) -> T:
    """Apply `step` to the whole batch until no element is `unfinished`.

    `step` must be safe to apply to a finished element. With a batched predicate, `while_loop` would
    also copy the whole state in each iteration.
    """
    return control.while_loop(lambda state: any_in_batch(unfinished(state).any()), step, start)


def update_in_groups[T](
    pending: Array, group: int, update: Callable[[Array, T], T], result: T
) -> T:
    """Fold `update(indices, result)` over the `pending` indices, `group` of them at a time."""
    zeros = jnp.zeros(len(pending), jnp.int32)
    counts = compute_if_any(pending.any(), lambda: jnp.cumsum(pending, dtype=jnp.int32), zeros)

    def update_next_group(state: tuple[Array, T]) -> tuple[Array, T]:
        done_count, result = state
        # The last group is padded by repeating the last pending index.
        ordinals = jnp.minimum(done_count + 1 + jnp.arange(group, dtype=jnp.int32), counts[-1])
        return done_count + group, update(jnp.searchsorted(counts, ordinals), result)

    return control.while_loop(
        lambda state: state[0] < counts[-1], update_next_group, (jnp.int32(0), result)
    )[1]


def recompute_where[T](
    pending: Array,
    function: Callable[[Any], T],
    args: Any,
    results: T,
    group_size: Callable[[Any], int],
) -> T:
    """Return `function(args)` if `pending`, else `results`.

    Under `vmap`, only the pending elements are computed, in groups of `group_size(batched)`, where
    `batched` flags the mapped arrays of `args`.
    """

    @custom_vmap
    def run(pending: Array, args: Any, results: T) -> T:
        return control.cond(pending, lambda: function(args), lambda: results)

    @run.def_vmap
    def run_batched(
        count: int, batched: Any, pending: Array, args: Any, results: T
    ) -> tuple[T, Any]:
        def broadcast(a: Array, is_mapped: bool) -> Array:
            return a if is_mapped else jnp.broadcast_to(a, (count, *a.shape))

        def update(elements: Array, results: T) -> T:
            def compute_element(index: Array) -> T:
                return function(jax.tree.map(lambda a, b: a[index] if b else a, args, batched[1]))

            values = jax.vmap(compute_element)(elements)
            return jax.tree.map(lambda a, b: a.at[elements].set(b), results, values)

        pending, results = jax.tree.map(broadcast, (pending, results), (batched[0], batched[2]))
        if count:
            results = update_in_groups(pending, min(group_size(batched[1]), count), update, results)
        return results, jax.tree.map(lambda _: True, results)

    return run(pending, args, results)


def tile_batches[T](
    function: Callable[[Any], T], *, size: int, shared: Callable[[Any], bool], devices: int
) -> Callable[[Any], T]:
    """Wrap `function`, which takes one pytree, to process a `vmap` batch one tile at a time.

    `size` is the size of one batch element in bytes. If `shared(batched)` is true, the elements
    share most of their work, which each tile would repeat, so the batch is not tiled.
    """
    jitted = jax.jit(function)
    return _add_tiling_rule(jitted, jitted, size, shared, devices)


def _add_tiling_rule(
    run: Callable, untiled: Callable, size: int, shared: Callable, devices: int
) -> Callable:
    """Add the tiling `vmap` rule to `run`.

    Under nested `vmap` an element is itself a batch, which `run` tiles and `untiled` does not.
    """
    function = custom_vmap(double_precision()(run))

    @function.def_vmap
    @double_precision()
    def apply_batching_rule(count: int, batched: Any, args: Any) -> tuple[Any, Any]:
        if jax.export.is_symbolic_dim(count):
            raise TypeError(
                SYMBOLIC_SIZE_MESSAGE.format(f"The batch has the symbolic size {count}")
            )
        flags, structure = jax.tree.flatten(batched[0])
        shard_count = math.gcd(count, devices)

        def vectorise(function: Callable) -> Callable:
            axes = [0 if flag else None for flag in flags]
            mapped = jax.vmap(lambda *leaves: function(jax.tree.unflatten(structure, leaves)), axes)
            return lambda args: mapped(*jax.tree.leaves(args))

        def map_leaves(transform_leaf: Callable[[Array], Array], args: Any) -> Any:
            return jax.tree.map(lambda a, flag: transform_leaf(a) if flag else a, args, batched[0])

        def run_tiles(args: Any, elements: int, tile: int) -> Any:
            tiles = Tiles(elements, tile)

            def compute_tile(start: Any) -> Any:
                return vectorise(untiled)(map_leaves(lambda a: tiles.slice(a, start), args))

            if tile > 1:
                return tiles.map(compute_tile)
            return lax.map(lambda i: run(map_leaves(lambda a: a[i], args)), jnp.arange(elements))

        def run_shard(args: Any) -> Any:
            elements = count // shard_count
            length = functools.partial(_choose_tile_length, elements, size)
            return dispatch_by_platform(length, functools.partial(run_tiles, args, elements))

        def run_batch(args: Any) -> Any:
            if count == 0 or shared(batched[0]):
                return vectorise(run)(args)
            if shard_count == 1:
                return run_shard(args)
            split = map_leaves(lambda a: a.reshape(shard_count, -1, *a.shape[1:]), args)
            return jax.tree.map(
                lambda a: a.reshape(count, *a.shape[2:]), vectorise(run_shard)(split)
            )

        result = _add_tiling_rule(
            run_batch, vectorise(untiled), size * max(count, 1), shared, devices
        )(args)
        return result, jax.tree.map(lambda _: True, result)

    return function


def _choose_tile_length(count: int, size: int, tuning: Tuning) -> int:
    """Return the number of elements per tile, for `count` elements of `size` bytes each."""
    simd_bytes = _MIN_VECTORISED_LENGTH * size
    byte_budget = (
        simd_bytes if tuning.tile_bytes < simd_bytes <= 2 * tuning.tile_bytes else tuning.tile_bytes
    )
    # Scratch memory holds about four tiles in float64, and should be much smaller than the batch.
    if count * size > tuning.tile_bytes:
        byte_budget = min(byte_budget, max(count * size // 48, simd_bytes, tuning.min_tile_bytes))
    length = choose_tile_length(count, min(byte_budget // size, tuning.max_tile_length))
    is_padded = _SIMD_WIDTH // 2 < length < count
    return min(length + -length % _SIMD_WIDTH, count) if is_padded else length


def map_in_batches[T](function: Callable[[Any], T], elements: Any, size: int) -> T:
    """Map `function` over axis 0 of `elements`, each `size` numbers, in cache-sized batches."""
    count = len(jax.tree.leaves(elements)[0])

    def map_batch(batch: Any) -> T:
        if len(jax.tree.leaves(batch)[0]) > 1:
            return jax.vmap(function)(batch)
        return jax.tree.map(lambda a: a[None], function(jax.tree.map(lambda a: a[0], batch)))

    def map_batches(tiles: Tiles) -> T:
        # Reverse mode recomputes each batch, or it would hold all of them at once.
        compute = map_batch if tiles.count == 1 else jax.checkpoint(map_batch)
        return tiles.map(lambda start: compute(tiles.slice(elements, start)))

    return dispatch_by_platform(
        lambda tuning: Tiles(count, choose_tile_length(count, tuning.batch_entries // size)),
        map_batches,
    )
