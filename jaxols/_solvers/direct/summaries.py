"""Closed-form fits from summaries alone, for rows that cannot be read again.

A summary with twice the digits of its data is more accurate than QR on the rows. Such a summary
is in float64 for float32 data, and in `DoubleDouble` for float64 data.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array

from ..._arrays import to_float64
from ..._linalg.extended import round_to_float64
from ..._model.penalty import Penalty
from ..._model.solution import Solution, SolveOptions
from ..._model.summary import CentredSummary, ColumnScales, Summary
from ..active_set import tall as active_set
from .data_access import DataAccess, access_summary
from .equations import Equations
from .solve import solve_equations


def solve_summary(
    centred: CentredSummary,
    penalty: Penalty,
    units: ColumnScales | None,
    intercept: bool,
    options: SolveOptions,
    error: Array | float,
    get_typical_squares: Callable[[Any], Array],
    elements: Any = None,
) -> tuple[Solution, Any]:
    """Return `(solution, inverse)` for a `centred` summary in `DoubleDouble` or in float64.

    A float64 summary of float64 data fails unless its error bound meets `options.rtol`.

    Args:
        centred: Its batch axis, if any, comes last.
        penalty: Its ridge may differ between targets only if it is nonsmooth.
        error: The relative error of the sums of a float64 summary.
        get_typical_squares: Maps an element of `elements` to the typical squares of its `SizeSums`.
    """
    deviations = None
    if penalty.standardize:
        unit = (
            1
            if units is None
            else units.x.reshape(-1, *[1] * round_to_float64(centred.weight).ndim)
        )
        deviations = round_to_float64(centred).compute_deviations(options.dtype, unit)

    def solve_element(summary: Summary, deviations: Any, element: Any) -> tuple[Solution, Any]:
        def get_access(equations: Equations, sums: Any, _y: None, element: Any) -> DataAccess:
            get_squares = partial(get_typical_squares, element)
            return access_summary(sums, equations, options.dtype, get_squares)

        scaled = penalty if deviations is None else to_float64(penalty).to_user_units(deviations)
        if scaled.is_nonsmooth:
            return active_set.solve_tall_active_set(
                summary, scaled, intercept, options, get_access, None, element
            )
        equations = Equations.from_summary(summary, scaled.ridge, intercept, options)
        access = get_access(equations, summary.sums, None, element)
        return solve_equations(equations, access, options)[:2]

    weight, solve = round_to_float64(centred.weight), solve_element
    if weight.ndim:
        solve = jax.vmap(solve, (Summary(-1, -1, None, None), -1, -1), -1)  # type: ignore[arg-type]
    summary = Summary.from_centred(centred, intercept, units, error)
    solution, inverse = solve(summary, deviations, elements)
    return solution.clear_r2_where(weight == 0), inverse
