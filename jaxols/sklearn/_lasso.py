"""Least squares with a fixed L1 penalty, with or without a ridge."""

import numbers
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.validation import check_is_fitted, check_scalar

from .._stored import stored_as
from ._base import IncrementalModel
from ._deferred import AnyMoments
from ._penalties import check_alphas
from ._rows import PaddedRows


@stored_as("jaxols.sklearn")
class ElasticNet(IncrementalModel):
    """A model that minimises half the mean squared error plus `alpha` times two penalties.

    The penalties are `l1_ratio * sum(|coef|)` and `(1 - l1_ratio) / 2 * sum(coef**2)`.

    Args:
        alpha: A non-negative number.
        l1_ratio: From 0 for a ridge to 1 for a lasso.
        fit_intercept: Whether to fit an intercept. It is never penalised.
        positive: Whether to keep every coefficient non-negative.
        precompute, max_iter, copy_X, tol, warm_start, random_state, selection: Ignored. The
            solution is exact.

    Attributes:
        coef_: (p,), or (k, p) for several targets.
        intercept_: () or (k,).
        n_iter_, dual_gap_: One and zero, for each target.

    Example:
        >>> from jaxols.sklearn import ElasticNet
        >>> print(ElasticNet(alpha=2).fit([[0], [1], [2], [3], [4]], [1, 3, 2, 5, 4]).coef_)
        [0.2]
    """

    __metadata_request__fit: ClassVar = {"check_input": UNUSED}
    n_iter_: Any
    dual_gap_: Any

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        l1_ratio: float = 0.5,
        fit_intercept: bool = True,
        precompute: Any = False,
        max_iter: int = 1000,
        copy_X: bool = True,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.precompute = precompute
        self.max_iter = max_iter
        self.copy_X = copy_X
        self.tol = tol
        self.warm_start = warm_start
        self.positive = positive
        self.random_state = random_state
        self.selection = selection

    def fit(self, X: Any, y: Any, sample_weight: Any = None, check_input: bool = True) -> Self:
        """Fit `X`, (n, p), to `y`, (n,) or (n, k). `check_input` is ignored: checks always run."""
        return self._fit(X, y, sample_weight)

    @property
    def sparse_coef_(self) -> Any:
        """(k, p): `coef_` as a SciPy matrix."""
        check_is_fitted(self)
        return scipy.sparse.csr_matrix(self.coef_)

    def _fit_rows(self, rows: PaddedRows, moments: AnyMoments | None) -> None:
        alpha, *extra_alphas = check_alphas("alpha", self.alpha).tolist()
        if extra_alphas:
            raise ValueError(f"alpha must be one number, but is {self.alpha!r}. Use LassoCV.")
        l1_ratio = check_scalar(self.l1_ratio, "l1_ratio", numbers.Real, min_val=0, max_val=1)
        scaled_alpha = alpha * float(rows.weights.sum() if moments is None else moments.weight)
        solution = self._solve(
            rows, moments, scaled_alpha * (1 - l1_ratio), 2 * scaled_alpha * l1_ratio
        )
        self._store(solution, moments, flat=True)
        k = len(solution.intercept)
        self.n_iter_, self.dual_gap_ = (1, np.float64(0)) if k == 1 else ([1] * k, np.zeros(k))


@stored_as("jaxols.sklearn")
class Lasso(ElasticNet):
    """`ElasticNet` with `l1_ratio=1`: half the mean squared error plus `alpha * sum(|coef|)`.

    Example:
        >>> from jaxols.sklearn import Lasso
        >>> print(Lasso(alpha=0.8).fit([[0], [1], [2], [3], [4]], [1, 3, 2, 5, 4]).coef_)
        [0.4]
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        precompute: Any = False,
        copy_X: bool = True,
        max_iter: int = 1000,
        tol: float = 1e-4,
        warm_start: bool = False,
        positive: bool = False,
        random_state: Any = None,
        selection: str = "cyclic",
    ) -> None:
        super().__init__(
            alpha,
            l1_ratio=1.0,
            fit_intercept=fit_intercept,
            precompute=precompute,
            max_iter=max_iter,
            copy_X=copy_X,
            tol=tol,
            warm_start=warm_start,
            positive=positive,
            random_state=random_state,
            selection=selection,
        )
