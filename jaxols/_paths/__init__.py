"""Fits for many penalties at once, scored by cross-validation."""

from .lasso import lasso_path
from .lasso_result import LassoPath
from .path import ridge_path
from .result import RidgePath

__all__ = ["LassoPath", "RidgePath", "lasso_path", "ridge_path"]
