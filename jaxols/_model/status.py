"""The status codes of a fit, and the messages that explain them."""

import enum
from typing import Any

import numpy as np

from .._arrays import is_double
from .._stored import publish_as


@publish_as("jaxols")
class Status(enum.IntEnum):
    """The values of `Fit.status`, which is an integer array so that it can leave `jit`.

    Example:
        >>> import jax, jax.numpy as jnp, jaxols
        >>> line = jax.jit(jaxols.fit)(jnp.arange(3.0), jnp.array([1, jnp.nan, 2]))
        >>> jaxols.Status(int(line.status)).name
        'INVALID_INPUT'
    """

    OK = 0
    NOT_CONVERGED = 1
    INACCURATE = 2
    INVALID_INPUT = 3


@publish_as("jaxols")
class FitWarning(RuntimeWarning):
    """A fit on concrete input ended as `NOT_CONVERGED` or `INACCURATE`.

    Example:
        >>> import warnings, jaxols
        >>> X, y = [[0, 1], [1, 1], [2, 4], [3, 2]], [1, 3, 2, 5]
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     result = jaxols.fit(X, y, solver=jaxols.GradientDescent(max_steps=1))
        >>> caught[0].category is jaxols.FitWarning
        True
    """


_UNCONFIRMED_OPTIMUM = (
    "the optimum under the lasso or bounds could not be confirmed. If a few rows are far larger or "
    "heavier than the rest, as with a code for missing values, give them a weight of zero. "
    "Otherwise add a ridge, or drop nearly dependent columns."
)
_ITERATION_LIMIT = (
    "the solver did not converge to its tolerance. Allow more steps (or epochs) or a larger "
    "rtol, add a ridge, or use NormalEquations()."
)
_INACCURATE_FIT = (
    "the columns are too nearly dependent, or the numbers too extreme, for an accurate answer. If "
    "a few rows are far larger or heavier than the rest, as with a code for missing values, give "
    "them a weight of zero. Otherwise rescale X and y, drop columns or raise the ridge."
)
_INACCURATE_KERNEL = (
    "a ridge is too small for the rounding error of K. Raise it, or centre and scale the features "
    "that K is computed from."
)
_INVALID_INPUT = (
    "the input holds NaN or infinity, a negative weight or penalty, crossed bounds, a K that "
    "is not symmetric and semidefinite, or integers that float32 "
    "cannot tell apart. Give missing rows a weight of zero; a call outside jit and vmap "
    "names the first bad value. Moments are also invalid after lax.psum: use merge_across."
)


def describe_divergence(stable_step: float) -> str:
    return (
        "step_size is too large, so the descent diverged. The largest stable step is "
        f"{stable_step:.4g}. Use a smaller one, or None."
    )


def explain_status(
    status: np.ndarray,
    dtype: Any,
    error: Any = None,
    stable_step: Any = None,
    is_kernel: bool = False,
) -> str:
    """Return one line for each failure in `status`: batch indices, cause and remedy.

    `dtype` is the fit's dtype. `error` is `None` except for the iterative solvers.
    """
    inaccuracy = _INACCURATE_KERNEL if is_kernel else _INACCURATE_FIT
    if not is_double(dtype):
        inaccuracy += " Float64 data, with jax_enable_x64 on, has more digits and range."
    causes = {
        Status.NOT_CONVERGED: _UNCONFIRMED_OPTIMUM if error is None else _ITERATION_LIMIT,
        Status.INACCURATE: inaccuracy,
        Status.INVALID_INPUT: _INVALID_INPUT,
    }
    lines = []
    for failure, cause in causes.items():
        failed = status == failure
        if not failed.any():
            continue
        location = ""
        if status.ndim:
            indices = [tuple(i) if len(i) > 1 else i[0] for i in np.argwhere(failed)[:8].tolist()]
            index_list = ", ".join(map(str, indices)) + ", ..." * int(failed.sum() > 8)
            location = f" in {failed.sum()} of {status.size} members ({index_list})"
        if failure == Status.NOT_CONVERGED and error is not None:
            max_error = np.asarray(error)[failed].max()
            if np.isfinite(max_error):
                cause += f" Its relative error is about {max_error:.1e}."
            elif stable_step is not None:
                cause = describe_divergence(
                    np.asarray(stable_step)[failed & ~np.isfinite(error)].min()
                )
            else:
                cause = "the descent diverged. Lower the learning rate, or use NormalEquations()."
        lines.append(f"{failure.name}{location}: {cause}")
    return "\n".join(lines)
