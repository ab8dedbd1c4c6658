"""Least squares with a fixed L2 penalty."""

from typing import Any

import numpy as np

from .._model.alignment import align_to_columns
from .._stored import stored_as
from ._base import IncrementalModel
from ._deferred import AnyMoments
from ._penalties import check_target_alphas
from ._rows import HostSolution, PaddedRows


@stored_as("jaxols.sklearn")
class Ridge(IncrementalModel):
    """Least squares with the penalty `alpha * |coef|**2`.

    Args:
        alpha: A number, or (k,) with one for each target.
        fit_intercept: Whether to fit an intercept. It is never penalised.
        copy_X, max_iter, tol, solver, random_state: Ignored. The solution is in closed form.
        positive: Whether to keep every coefficient non-negative.

    Attributes:
        coef_: (p,), or (k, p) for several targets.
        intercept_: () or (k,).
        n_iter_: (k,) ones.
        solver_: "cholesky".

    Example:
        >>> from jaxols.sklearn import Ridge
        >>> print(Ridge(alpha=10).fit([[0], [1], [2], [3], [4]], [1, 3, 2, 5, 4]).coef_)
        [0.4]
    """

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.copy_X = copy_X
        self.max_iter = max_iter
        self.tol = tol
        self.solver = solver
        self.positive = positive
        self.random_state = random_state

    def _fit_rows(self, rows: PaddedRows, moments: AnyMoments | None) -> None:
        alpha = check_target_alphas(
            align_to_columns("alpha", self.alpha, self._names.y), rows.y.shape[1]
        )
        self._store(self._solve(rows, moments, alpha), moments)

    def _store(self, solution: HostSolution, moments: AnyMoments | None, flat: bool = True) -> None:
        super()._store(solution, moments, flat)
        self.n_iter_, self.solver_ = np.ones(len(solution.intercept), np.int32), "cholesky"
