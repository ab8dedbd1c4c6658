"""Plans the fused kernel of `solve_normal_equations`, and unpacks its results."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._arrays import UNIT_ROUNDOFF, is_double
from ..._linalg.elimination import Basis
from ..._linalg.extended import DoubleDouble
from ..primitive import Batching
from ..records import (
    Attempt,
    CrossProducts,
    FactorNorms,
    InverseParts,
    RowChecks,
    Rows,
    StepNorms,
    Tolerances,
    Transform,
)
from .compiler import LANES
from .cross_products import bound_summation_error, plan_cross_products, plan_gram, plan_sums
from .elimination import count_ordered_roundings, plan_elimination
from .launch import Output, Scratch, Stage, launch
from .outputs import FACTOR, NORM_COUNT, TARGET_ROW_COUNT
from .residual_products import plan_unknowns
from .row_passes import plan_row_passes
from .rows import plan_rows
from .simd import pad_to_lanes
from .solve import normal_equations
lazy from . import interleaved

_SCRATCH_ROWS = "mean", "spread", "norm", "reciprocal", "noise", "probe"
# Beyond this, the interleaved matrices no longer fit in the L1 cache.
_MAX_INTERLEAVED_COLUMNS = 40
_SEGMENT_PIECE_ROWS = 2**14  # A longer segment is summed in pieces, which keeps its sums short.


def solve_normal_equations(
    rows: Rows,
    products: CrossProducts | None,
    ridge: Array | None,
    z: Any,
    is_active: Array | None,
    *,
    intercept: bool,
    tolerances: Tolerances,
    invert: bool,
    batching: Batching,
    segment: tuple[Array, Array] | None = None,
) -> Attempt:
    """Run the kernel of `solve_normal_equations`, which also takes two operands of its own.

    `products` may hold `DoubleDouble`s, which then replace `rows`. A `segment` restricts weighted
    `rows` to the range from its first index up to its second.
    """
    n, m, k = len(rows.X), rows.X.shape[1] + 1, rows.y.shape[1]
    stride, double = pad_to_lanes(m), is_double(rows.y.dtype)
    null_capacity = tolerances.null_capacity if double else 0
    vector_count = max(k, null_capacity)
    rounding = bound_summation_error(n, m) + m * UNIT_ROUNDOFF
    saved_rounding = (m - count_ordered_roundings(m)) * UNIT_ROUNDOFF

    transform = products and Transform(products.shift_x, products.shift_y)
    stage = plan_rows(rows, transform, batching.is_transposed) | plan_unknowns(m, k, z)
    if products is None:
        stage |= plan_cross_products(rows)
    else:
        stage |= plan_gram(m, k) | plan_sums(products.sums)
    stage |= plan_elimination(m) | plan_row_passes(n, m, vector_count)
    fields: dict[str, Any] = {
        "output_norms": Output((NORM_COUNT,)),
        "output_targets": Output((TARGET_ROW_COUNT, k)),
        "output_high": Output((m, k)),
        "output_low": Output((m, k)) if double else None,
        "output_matrix": Output((m, m)) if invert else None,
        "output_columns": Output((4, m)) if invert else None,
        "output_is_triangular": Output(()) if saved_rounding else None,
        **tolerances._asdict(),
        **dict(rounding=rounding, null_capacity=null_capacity, is_double=double),
        **dict(has_intercept=intercept, input_ridge=ridge),
        "ridge_step": None if ridge is None else ridge.ndim,
        "input_active": is_active,
        **dict.fromkeys(_SCRATCH_ROWS, Scratch(stride)),
        "work": Scratch(3 * stride),
        "energy": Scratch(vector_count),
        "change": Scratch(2 * vector_count * stride),
        "null_vectors": Scratch(2 * null_capacity * stride),
    }
    stage |= Stage(fields, cycles=m * m * k)
    is_batch = any(jax.tree.leaves(batching.is_mapped)) and segment is None
    if segment is not None:
        count = segment[1] - segment[0]
        piece_count = jnp.clip(count // _SEGMENT_PIECE_ROWS, 1, stage.fields["piece_count"])
        rounding = bound_summation_error(count, m, piece_count) + m * UNIT_ROUNDOFF
        operand = jnp.stack([segment[0], count, piece_count, rounding])
        stage |= Stage(dict(input_segment=operand, pass_piece_count=1))
    if is_batch and m + k <= _MAX_INTERLEAVED_COLUMNS and z is None and not double:
        stage |= Stage({}, worker_size=interleaved.get_scratch_size(m, k))
        outputs = launch(interleaved.interleaved_normal_equations, stage, group_size=LANES)
    else:
        outputs = launch(normal_equations, stage)

    norms, targets = jnp.unstack(outputs["output_norms"]), jnp.unstack(outputs["output_targets"])
    *step_norms, intercepts, tss = targets
    inverse = None
    if invert:
        independent, shift, totals, squares = jnp.unstack(outputs["output_columns"])
        basis = Basis(outputs["output_matrix"].T, independent != 0)
        inverse = InverseParts(basis, shift[1:], totals, squares)
    return Attempt(
        DoubleDouble(outputs["output_high"], outputs["output_low"])
        if double
        else outputs["output_high"],
        StepNorms(*step_norms),
        intercepts,
        tss,
        FactorNorms(*norms[: len(FACTOR)]),
        RowChecks(*norms[len(FACTOR) :]),
        jnp.asarray(rounding - saved_rounding * outputs.get("output_is_triangular", 0)),
        inverse,
    )
