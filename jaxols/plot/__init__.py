"""Plots of least squares. Each function takes the data and `ax=`, and returns the axes."""

from .._adapters import require_extra

with require_extra("plot"):
    from ._geometry import descent, projection
    from ._paths import lasso_path, ridge_path
    from ._regression import fit, residuals

__all__ = ["descent", "fit", "lasso_path", "projection", "residuals", "ridge_path"]
