"""Standard errors, tests and intervals."""

from .covariance import HC, Classical, Cluster, NeweyWest
from .inference import Inference
from .regress import infer
from .report import Report
from .wald import WaldTest

__all__ = ["HC", "Classical", "Cluster", "Inference", "NeweyWest", "Report", "WaldTest", "infer"]
