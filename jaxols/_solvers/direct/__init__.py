"""The closed-form solvers. `solve.py` holds the main steps: factor, solve, check."""

from .solvers import QR, SVD, NormalEquations

__all__ = ["QR", "SVD", "NormalEquations"]
