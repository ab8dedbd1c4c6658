"""The summary of each group of rows, in plain JAX.

Row indices are sorted by label and split into short chunks, none of which spans two groups. Each
chunk is summarised by the kernels for a batch of small fits, and each group merges its chunks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, tree

from .._arrays import (
    divide,
    double_precision,
    get_real_dtype,
    select,
)
from .._execution import control
from .._execution.rows import fold_leading_axis, map_shards
from .._execution.tiles import choose_tile_length, zeros_like_result
from .._execution.tuning import dispatch_by_platform
from .._model.design import Design
from .._model.problem import Problem
from .._model.summary import CentredSummary, centre_sums, merge_summaries
from .._model.typical import SizeSums
from .gradient import Solved
from .subsets import (
    SummarySolver,
    count_summary_bytes,
    gather_rows,
    map_in_tiles,
    replace_pending,
    sample_range,
    summarise_chunks,
    take_elements,
)


class SortedRows(NamedTuple):
    order: Array  # Row indices, sorted by label.
    starts: Array  # The offset of each group in `order`, followed by the end of the last.

    @staticmethod
    @double_precision()
    def from_labels(labels: Array, groups: int) -> SortedRows:
        # One array of keys sorts several times faster than keys with values.
        keys = (labels.astype(jnp.int64) << 32) | jnp.arange(len(labels), dtype=jnp.int64)
        order = lax.sort(keys, is_stable=False).astype(jnp.int32)
        sizes = jnp.zeros(groups + 1, jnp.int32).at[labels + 1].add(1, mode="drop")
        return SortedRows(order, jnp.cumsum(sizes, dtype=jnp.int32))

    @property
    def length(self) -> int:
        """The rows per chunk: few enough that the chunks hold less padding than data."""
        average = len(self.order) // (len(self.starts) - 1)
        return min(2 ** max((2 * average // 3).bit_length() - 1, 1), 64)

    @property
    def max_chunk_count(self) -> int:
        rows, groups = len(self.order), len(self.starts) - 1
        return rows // self.length + min(groups, rows)

    def compute_chunk_ends(self, is_selected: Any = True) -> Array:
        """Return the cumulative chunk count by group, counting only those where `is_selected`."""
        return jnp.cumsum(-(-jnp.diff(self.starts) // self.length) * is_selected, dtype=jnp.int32)

    def gather_chunks(
        self, problem: Problem, ends: Array, chunk_indices: Array
    ) -> tuple[Array, tuple]:
        """Return the labels and rows of the chunks at `chunk_indices`.

        For an index past the last chunk, the label is out of range.
        """
        labels = jnp.searchsorted(ends, chunk_indices, side="right").astype(jnp.int32)
        chunk_offsets = chunk_indices - jnp.pad(ends, (1, 0))[labels]
        start, stop = (self.starts.at[labels + i].get(mode="clip")[:, None] for i in (0, 1))
        indices = (
            start + chunk_offsets[:, None] * self.length + jnp.arange(self.length, dtype=jnp.int32)
        )
        return labels, gather_rows(problem, self.order.at[indices].get(mode="clip"), indices < stop)


def _scan_segments(s: CentredSummary, labels: Array) -> CentredSummary:
    """Merge into each entry of `s` all earlier ones with its label, by doubling.

    Equal `labels` must be adjacent.
    """

    def has_predecessor(span: Array) -> Array:
        return (jnp.roll(labels, span) == labels) & (jnp.arange(len(labels)) >= span)

    def double_span(state: tuple[Array, CentredSummary]) -> tuple[Array, CentredSummary]:
        span, s = state
        return 2 * span, select(
            has_predecessor(span),
            merge_summaries(tree.map(lambda a: jnp.roll(a, span, -1), s), s),
            s,
        )

    return control.while_loop(
        lambda state: has_predecessor(state[0]).any(), double_span, (jnp.int32(1), s)
    )[1]


def _summarise_groups(
    problem: Problem, rows: SortedRows, is_selected: Any, extended: bool
) -> CentredSummary:
    """Return the summary of each group in `rows`. It is empty unless `is_selected`."""
    ends, groups = rows.compute_chunk_ends(is_selected), len(rows.starts) - 1

    def summarise_in_tiles(tile: int) -> CentredSummary:
        def summarise_tile(start: Array) -> tuple[Array, CentredSummary]:
            labels, chunks = rows.gather_chunks(
                problem, ends, start + jnp.arange(tile, dtype=jnp.int32)
            )
            return labels, summarise_chunks(chunks, extended)

        def add_tile(state: tuple[Array, CentredSummary]) -> tuple[Array, CentredSummary]:
            start, totals = state
            labels, s = summarise_tile(start)
            # The first group may have begun in an earlier tile.
            s = tree.map(lambda *a: jnp.concatenate(a, -1), take_elements(totals, labels[:1]), s)
            labels = jnp.concatenate([labels[:1], labels])
            s = _scan_segments(s, jnp.where(labels < groups, labels, -jnp.arange(1, tile + 2)))
            last_chunk_labels = jnp.where(jnp.diff(labels, append=groups) > 0, labels, groups)
            return start + tile, tree.map(
                lambda a, b: a.at[..., last_chunk_labels].set(b, mode="drop"), totals, s
            )

        zero_summary = zeros_like_result(summarise_tile, jnp.int32(0))[1]
        totals = tree.map(lambda a: jnp.zeros((*a.shape[:-1], groups), a.dtype), zero_summary)
        return control.while_loop(
            lambda state: state[0] < ends[-1], add_tile, (jnp.int32(0), totals)
        )[1]

    width = problem.column_count + problem.target_count
    chunk_bytes = (4 * rows.length * width * 8 + count_summary_bytes(problem)) * (
        8 if extended else 1
    )
    return dispatch_by_platform(
        lambda tuning: choose_tile_length(
            rows.max_chunk_count, tuning.summary_tile_bytes // chunk_bytes
        ),
        summarise_in_tiles,
    )


class GroupedRows:
    """The rows of `problem`, scaled by `task.units`, and each device's sorted row indices."""

    def __init__(self, problem: Problem, labels: Array, groups: int, task: SummarySolver) -> None:
        self.problem, self.groups = problem.scale_by(task.units), groups
        self.task = task._replace(sample_sizes=self._sample_sizes)
        self.rows = map_shards(
            lambda a: SortedRows.from_labels(a, groups), (labels,), problem.devices
        )

    def solve_in_float64(self) -> Solved:
        s, length = self._summarise(True, False), tree.map(lambda a: a[0], self.rows).length

        def solve_tile(indices: Array) -> Solved:
            return self.task.solve_in_float64(take_elements(s, indices), indices, length)

        return map_in_tiles(solve_tile, self.groups, 4 * count_summary_bytes(self.problem))

    def solve_precisely(self, pending: Array, solved: Solved) -> Solved:
        """Replace the `pending` fits of `solved` by those from double-double summaries."""
        s = self._summarise(pending, True)

        def solve_tile(indices: Array) -> Solved:
            return self.task.solve_precisely(take_elements(s, indices), indices)

        return replace_pending(pending, solve_tile, solved, count_summary_bytes(self.problem))

    def _map_shards[T](self, function: Callable[[Problem, SortedRows], T]) -> T:
        def process_shard(X: Array, y: Array, weights: Array, rows: SortedRows) -> T:
            return function(Problem(X, y, weights), tree.map(lambda a: a[0], rows))

        return map_shards(process_shard, (*self.problem.rows, self.rows), len(self.rows.order))

    def _summarise(self, is_selected: Any, extended: bool) -> CentredSummary:
        parts = self._map_shards(lambda a, rows: _summarise_groups(a, rows, is_selected, extended))
        return fold_leading_axis(merge_summaries, parts)

    def _sample_sizes(self, group: Array) -> SizeSums:
        def sample_shard(shard: Problem, rows: SortedRows) -> SizeSums:
            start, count = rows.starts[group], rows.starts[group + 1] - rows.starts[group]
            return sample_range(shard, lambda i: rows.order.at[start + i].get(mode="clip"), count)

        return tree.map(lambda a: a.sum(0), self._map_shards(sample_shard))


def summarise_groups_differentiably(groups: int, problem: Problem, labels: Array) -> CentredSummary:
    """Return each group's summary in the data's dtype, with differentiable operations."""
    weights = problem.weights.astype(get_real_dtype(problem.dtype))[:, None]  # type: ignore[union-attr]

    def sum_by_group(a: Array, labels: Array) -> Array:
        return jax.ops.segment_sum(a, labels, groups)

    def compute_means(a: Array) -> Array:
        sums = sum_by_group(a * weights, labels)
        return lax.stop_gradient(divide(sums, sum_by_group(weights, labels)))

    shift_x, shift_y = map(compute_means, problem.clear_ignored_rows().rows[:2])

    def sum_shard(X: Array, y: Array, weights: Array, labels: Array) -> Any:
        rows = SortedRows.from_labels(labels, groups)
        chunk_indices = jnp.arange(rows.max_chunk_count, dtype=jnp.int32)
        labels, (X, y, weights) = rows.gather_chunks(
            Problem(X, y, weights), rows.compute_chunk_ends(), chunk_indices
        )
        designs = Design(
            Problem(X, y, weights), shift_x[labels], shift_y[labels], differentiable=True
        )
        sums = jax.vmap(lambda design: design.sum_block(design.build_full_block()))(designs)
        return tree.map(lambda a: sum_by_group(a, labels), sums)

    shard_sums = map_shards(sum_shard, (*problem.rows, labels), problem.devices)
    return centre_sums(
        tree.map(lambda a: jnp.moveaxis(a.sum(0), 0, -1), shard_sums), shift_x.T, shift_y.T, True
    )
