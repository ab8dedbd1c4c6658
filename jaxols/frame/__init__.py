"""Regression on pandas and polars dataframes, described by a formula."""

from .._adapters import require_extra

with require_extra("frame"):
    from ._inference import FrameFit, FrameInference
    from ._ols import ols

__all__ = ["FrameFit", "FrameInference", "ols"]
