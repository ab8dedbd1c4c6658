"""The one loop over tiles: of the rows, of the columns, or of a batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax, tree

from . import control


def zeros_like_result[T](function: Callable[..., T], *args: Any) -> T:
    return tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(function, *args))


def choose_tile_length(size: int, max_length: int) -> int:
    """Return the length, up to `max_length` but at least 1, of the fewest equal tiles of `size`."""
    return -(-size // -(-size // max(max_length, 1)))


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Tiles of `length` indices that cover `range(size)`. The last may overlap the previous one."""

    size: int
    length: int

    @property
    def count(self) -> int:
        return -(-self.size // self.length)

    def slice[T](self, arrays: T, start: Any, axis: int = 0) -> T:
        """Return the tile of each of `arrays` that begins at `start`."""
        if self.count == 1:
            return arrays
        return tree.map(
            lambda a: lax.dynamic_slice_in_dim(
                a, start, self.length, axis, allow_negative_indices=False
            ),
            arrays,
        )

    def map[T](self, compute: Callable[[Any], T], axis: int = 0) -> T:
        """Concatenate `compute(start)` along `axis`. An index may have several entries on it."""
        if self.count == 1:
            return compute(0)
        compute, zero = jax.jit(compute), jnp.int32(0)

        def allocate(part: Array) -> Array:
            shape = list(part.shape)
            shape[axis] = shape[axis] // self.length * self.size
            return jnp.zeros(shape, part.dtype)

        def store(outputs: T, parts: T, start: Array) -> T:
            def update(output: Array, part: Array) -> Array:
                offset = start * (part.shape[axis] // self.length)
                return lax.dynamic_update_slice_in_dim(
                    output, part, offset, axis % part.ndim, allow_negative_indices=False
                )

            return tree.map(update, outputs, parts)

        # Store each tile one iteration late: XLA does not vectorise what it fuses into a store.
        def step(index: Array, state: tuple) -> tuple:
            start = self._get_start(index.astype(jnp.int32))
            return store(*state), compute(start), start

        parts = zeros_like_result(compute, zero)
        return store(
            *control.fori_loop(0, self.count, step, (tree.map(allocate, parts), parts, zero))
        )

    def reduce[T](self, compute: Callable[[Any, Any], T], merge: Callable, empty: float = 0) -> T:
        """Merge `compute(start, is_new)` over all tiles, into an accumulator filled with `empty`.

        `is_new` masks the indices that no earlier tile has. It is `None` if no tiles overlap.
        """
        if self.count == 1:
            return compute(0, None)

        @jax.jit
        def compute_tile(index: Array) -> T:
            start, offsets = self._get_start(index), jnp.arange(self.length, dtype=jnp.int32)
            is_new = offsets >= index * self.length - start if self.size % self.length else None
            return compute(start, is_new)

        def step(total: T, index: Array) -> tuple[T, None]:
            return merge(total, compute_tile(index)), None

        zeros = zeros_like_result(compute_tile, jnp.int32(0))
        initial = tree.map(lambda a: jnp.full_like(a, empty), zeros)
        return control.scan(step, initial, jnp.arange(self.count, dtype=jnp.int32))[0]

    def _get_start(self, index: Array) -> Array:
        return jnp.minimum(index * self.length, self.size - self.length)
