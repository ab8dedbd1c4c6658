"""The replacement for `jnp.linalg.lstsq`."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ._arrays import abs2, adjoint_matmul, get_epsilon, matmul, standard_promotion
from ._execution.jit_cache import cached_jit
from ._execution.sharding import run_on_mesh
from ._fit import fit_data
from ._model.alignment import align_rows
from ._model.conversion import as_numbers, as_real, is_traced
from ._model.inputs import Data, check_data
from ._model.result import Fit, report_status
from ._singular_values import SingularValues
from ._solvers.direct import NormalEquations

Outputs = tuple[Array, Array, Array, Array]


def lstsq(
    a: ArrayLike, b: ArrayLike, rcond: ArrayLike | None = None, *, numpy_resid: bool = False
) -> Outputs:
    """Return the least-norm `x` that minimises `|b - a @ x|`, as `jnp.linalg.lstsq` does.

    Args:
        a: (n, p).
        b: (n,) or (n, k).
        rcond: As in NumPy: singular values up to `rcond` times the largest count as zero, and a
            negative number means machine epsilon. `None` is `fit`'s rule, which ignores units.
        numpy_resid: Return empty residuals unless `a` is tall and of full rank. Not for `jit`.

    Returns:
        `x`; the squared norm of each residual, (k,) or (1,); the rank; and the singular values.
        Under `jit`, the singular values cost nothing unless they are used.

    Example:
        >>> import jaxols
        >>> x, _, rank, _ = jaxols.lstsq([[1, 2], [2, 4], [3, 6]], [5, 10, 15])
        >>> print(x, rank)
        [1. 2.] 1
    """
    a, b = map(as_numbers, "ab", align_rows(a=a, b=b), strict=True)
    if a.ndim != 2 or b.ndim not in (1, 2):
        raise TypeError(
            f"a must have shape (n, p) and b (n,) or (n, k), but a has shape {a.shape} and b has "
            f"shape {b.shape}. To solve a batch, use jax.vmap."
        )
    data = check_data(a, b, names=("a", "b"))
    if rcond is not None:
        rcond = as_real("rcond", rcond)
        if rcond.ndim or (not is_traced(rcond) and np.isnan(rcond)):
            raise ValueError(f"rcond must be None or one number, but is {rcond}.")
    result, (x, residuals, rank, values) = _compute_lstsq(data, rcond)
    report_status(result, data, "a", "b", "weights", "ridge")
    if numpy_resid and (a.shape[0] <= a.shape[1] or rank < a.shape[1]):
        residuals = residuals[:0]
    return x, residuals, rank, values


@cached_jit()
@standard_promotion()
def _compute_lstsq(data: Data, rcond: Array | None) -> tuple[Fit, Outputs]:
    return run_on_mesh(_solve_least_norm, data, rcond)


def _solve_least_norm(devices: int, data: Data, rcond: Array | None) -> tuple[Fit, Outputs]:
    a, b = data.to_arrays()[:2]
    is_wide = a.shape[0] < a.shape[1]
    spectrum = SingularValues(a.mT.conj() if is_wide else a, devices) if a.size else None
    values = spectrum.values if spectrum else a.real.ravel()

    def fit_without_intercept(a: Array, b: Array) -> Fit:
        return fit_data(Data(a, b, None, None), NormalEquations(), False)

    if rcond is None or spectrum is None:
        result = fit_without_intercept(a, b)
        x, residuals, rank = result.coef, result.rss, result.rank
    else:
        is_above_cutoff = values > jnp.where(rcond < 0, get_epsilon(a.dtype), rcond) * values[0]
        basis, rank = spectrum.compute_subspace(is_above_cutoff), is_above_cutoff.sum()
        result = (
            fit_without_intercept(adjoint_matmul(basis, a), adjoint_matmul(basis, b))
            if is_wide
            else fit_without_intercept(matmul(a, basis), b)
        )
        x = result.coef if is_wide else matmul(basis, result.coef)
        residuals = abs2(b - matmul(a, x)).sum(0) if is_wide else result.rss
    return result, (data.select_targets(x), residuals, jnp.asarray(rank, int), values)
