"""Fits of streams, rolling windows and groups, computed from mergeable summaries."""

from .groups import grouped
from .moments import Moments
from .stream import fit_stream
from .windows import rolling

__all__ = ["Moments", "fit_stream", "grouped", "rolling"]
