"""The summaries of every window of consecutive rows.

The rows are split into short chunks. The windows that end in one chunk share a core of whole
chunks, and add a head of earlier rows and a tail from that chunk. Heads and tails are running
summaries, so a window costs a few merges whatever its length, and no row is ever subtracted.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, tree

from .._arrays import select, to_float64
from .._execution import control
from .._execution.scans import scan_with_prefetch
from .._model.problem import Problem
from .._model.summary import CentredSummary, merge_summaries
from .subsets import count_summary_bytes, gather_rows, map_in_tiles, summarise_chunks, take_elements


class WindowPlan(NamedTuple):
    window: int | None
    length: int  # Rows in a chunk.
    chunks: int
    core: int  # Chunks in a core.
    extra: int  # Rows that every head has: `window % length`.

    @staticmethod
    def from_window(problem: Problem, window: int | None, copies: int = 1) -> WindowPlan:
        # `copies` summaries for each chunk take about as much memory as the rows.
        n, min_length = problem.row_count, min(max(copies * problem.column_count, 48), 128 * copies)
        if window is None:
            chunks = -(-n // min_length)
            return WindowPlan(
                None, min_length, chunks, 2 ** (chunks - 1).bit_length() * (chunks > 1), 0
            )
        lengths = range(min_length, 2 * min_length) if window >= min_length else [window]
        length = min(lengths, key=lambda length: window % length)
        return WindowPlan(window, length, -(-n // length), window // length - 1, window % length)

    def is_full(self, rows: Array, n: int) -> Array:
        """Return whether each window that ends at one of `rows` is full and within the `n` rows."""
        return (rows >= (self.window or 1) - 1) & (rows < n)

    def get_row_indices(self, chunks: Array) -> Array:
        """Return the row indices of `chunks`, with shape (length, len(chunks))."""
        return chunks * self.length + jnp.arange(self.length, dtype=jnp.int32)[:, None]


def gather_rows_in_range(problem: Problem, index: Array) -> tuple[Array, Array, Array]:
    return gather_rows(problem, index, (index >= 0) & (index < problem.row_count))


def merge_cores(plan: WindowPlan, totals: CentredSummary) -> CentredSummary:
    """Return, for each chunk, the merged `totals` of the `plan.core` chunks before it."""

    def shift_chunks(s: CentredSummary, offset: Array) -> CentredSummary:
        index = jnp.arange(plan.chunks, dtype=jnp.int32) - offset
        in_range = index >= 0
        return tree.map(lambda a: jnp.where(in_range, a, 0), take_elements(s, index))

    # Each step doubles the span, or extends it by one chunk.
    steps, span = [], 0
    for digit in f"{plan.core:b}":
        steps += [(span, True)] * (span > 0) + [(2 * span, False)] * int(digit)
        span = 2 * span + int(digit)
    cores = previous_totals = shift_chunks(totals, jnp.int32(1))

    def step(
        cores: CentredSummary, instruction: tuple[Array, Array]
    ) -> tuple[CentredSummary, None]:
        span, is_doubling = instruction
        return merge_summaries(
            cores, shift_chunks(select(is_doubling, cores, previous_totals), span)
        ), None

    if plan.core == 1:
        return cores
    spans, is_doubling = zip(*steps[1:], strict=True)
    return control.scan(step, cores, (np.int32(spans), np.array(is_doubling)))[0]  # type: ignore[arg-type]


def scan_windows[T](
    plan: WindowPlan,
    problem: Problem,
    cores: CentredSummary | None,
    chunks: Array,
    number: Callable,
    finish: Callable[[CentredSummary, Array], T],
    scan: Callable = scan_with_prefetch,
) -> T:
    """Return `finish(summaries, last_rows)` for the windows that end in `chunks`.

    The results are stacked by row offset within the chunk, as (length, ..., chunks). `number`
    converts the rows to the precision of `cores`.
    """
    ends = chunks * plan.length
    tail_rows = _gather_row_ranges(problem, number, ends, plan.length)
    empty_summary = _make_empty_summary(*tree.map(lambda a: a[0], tail_rows))

    def add_row(total: CentredSummary, row: tuple) -> CentredSummary:
        return merge_summaries(total, _summarise_row(*row))

    heads = None
    if plan.window is not None:
        head_rows = _gather_row_ranges(
            problem, number, ends - plan.window, plan.length + plan.extra
        )
        heads = scan(lambda s, row: (add_row(s, row), s), empty_summary, head_rows, reverse=True)
        heads = tree.map(lambda a: a[: plan.length], heads)

    def advance(tail: CentredSummary, inputs: tuple) -> tuple[CentredSummary, T]:
        row, head, last_rows = inputs
        tail = add_row(tail, row)
        return tail, finish(tail if head is None else merge_summaries(tail, head), last_rows)

    return scan(
        advance,
        empty_summary if cores is None else take_elements(cores, chunks),
        (tail_rows, heads, plan.get_row_indices(chunks)),
    )


def summarise_all_windows(
    plan: WindowPlan, problem: Problem, cores: CentredSummary | None, chunks: Array
) -> CentredSummary:
    """Return the summaries that `scan_windows` passes to `finish`, in float64, by parallel scans.

    A partial window gets an empty summary, so that its dependent columns trigger no branch.
    """
    ends, merge_each = chunks * plan.length, jax.vmap(merge_summaries)

    def scan_rows(first: Array, count: int, reverse: bool) -> CentredSummary:
        rows = jax.vmap(_summarise_row)(*_gather_row_ranges(problem, to_float64, first, count))
        return lax.associative_scan(merge_each, rows, reverse)

    summaries = scan_rows(ends, plan.length, False)
    if cores is not None:
        summaries = jax.vmap(merge_summaries, (None, 0))(take_elements(cores, chunks), summaries)
    if plan.window is not None:
        heads = scan_rows(ends - plan.window, plan.length + plan.extra, True)
        heads = tree.map(lambda a: jnp.concatenate([a[1:], 0 * a[:1]])[: plan.length], heads)
        summaries = merge_each(summaries, heads)
    full = to_row_order(plan.is_full(plan.get_row_indices(chunks), problem.row_count))
    return tree.map(lambda a: jnp.where(full, a, 0), to_row_order(summaries))


def _gather_row_ranges(problem: Problem, number: Callable, first: Array, count: int) -> tuple:
    """Return `(x, y, weight)` of `count` rows from each of `first`, as (count, ..., chunks)."""
    X, y, weights = gather_rows_in_range(
        problem, first + jnp.arange(count, dtype=jnp.int32)[:, None]
    )
    return number((X.mT, y.mT, weights.astype(X.real.dtype)))


def _summarise_row(x: Any, y: Any, weight: Any) -> CentredSummary:
    return _make_empty_summary(x, y, weight)._replace(shift_x=x, shift_y=y, weight=weight)


def _make_empty_summary(x: Any, y: Any, weight: Any) -> CentredSummary:
    products = x[:, None] * x[None], x[:, None] * y[None], y.real
    return tree.map(jnp.zeros_like, CentredSummary(weight, x, y, x, y, *products))


def to_row_order[T](arrays: T) -> T:
    """Reshape `arrays` from (length, ..., chunks) to (..., rows)."""
    return tree.map(lambda a: jnp.moveaxis(a, 0, -1).reshape(*a.shape[1:-1], -1), arrays)


def to_offset_order[T](arrays: T, length: int) -> T:
    """Reshape `arrays` from (..., rows) to (length, ..., chunks), which undoes `to_row_order`."""
    return tree.map(lambda a: jnp.moveaxis(a.reshape(*a.shape[:-1], -1, length), -1, 0), arrays)


def summarise_window_chunks(
    plan: WindowPlan, problem: Problem, extended: bool, chunks: Array
) -> CentredSummary:
    return summarise_chunks(gather_rows_in_range(problem, plan.get_row_indices(chunks).T), extended)


def summarise_cores(plan: WindowPlan, problem: Problem, extended: bool) -> CentredSummary | None:
    if not plan.core:
        return None
    totals = partial(summarise_window_chunks, plan, problem, extended)
    return merge_cores(
        plan, map_in_tiles(totals, plan.chunks, plan.length * count_summary_bytes(problem))
    )
