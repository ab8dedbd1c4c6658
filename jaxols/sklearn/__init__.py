"""Replacements for scikit-learn's least-squares, ridge, lasso and kernel ridge estimators."""

from .._adapters import require_extra

with require_extra("sklearn"):
    from ._kernel_ridge import KernelRidge
    from ._lasso import ElasticNet, Lasso
    from ._lasso_cv import LassoCV
    from ._linear_regression import LinearRegression
    from ._ridge import Ridge
    from ._ridge_cv import RidgeCV

__all__ = ["ElasticNet", "KernelRidge", "Lasso", "LassoCV", "LinearRegression", "Ridge", "RidgeCV"]
