"""Linear least squares for JAX."""

from ._fit import fit
from ._lstsq import lstsq
from ._model.loss import squared_error
from ._model.result import Fit
from ._model.status import FitWarning, Status
from ._solvers.direct import QR, SVD, NormalEquations
lazy from ._inference import HC, Classical, Cluster, Inference, NeweyWest, Report, WaldTest, infer

# The lazily imported packages would triple the import time, so they load on first use.
lazy from ._kernel_ridge import fit_kernel, kernel_path
lazy from ._paths import LassoPath, RidgePath, lasso_path, ridge_path
lazy from ._solvers.iterative import (
    SGD,
    ConjugateGradient,
    DescentPath,
    GradientDescent,
    descent_path,
)
lazy from ._streaming import Moments, fit_stream, grouped, rolling

__all__ = [
    "HC",
    "QR",
    "SGD",
    "SVD",
    "Classical",
    "Cluster",
    "ConjugateGradient",
    "DescentPath",
    "Fit",
    "FitWarning",
    "GradientDescent",
    "Inference",
    "LassoPath",
    "Moments",
    "NeweyWest",
    "NormalEquations",
    "Report",
    "RidgePath",
    "Status",
    "WaldTest",
    "descent_path",
    "fit",
    "fit_kernel",
    "fit_stream",
    "grouped",
    "infer",
    "kernel_path",
    "lasso_path",
    "lstsq",
    "ridge_path",
    "rolling",
    "squared_error",
]
