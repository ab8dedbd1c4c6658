"""Iterative solvers that minimise the squared error. Start reading at `gradient_descent.py`.

`standardise_problem` builds a quadratic `StandardisedSystem`. `minimise_with_restarts` runs a
`DescentMethod` on it until the `StoppingRule` is met. `to_iterative_solution` converts the result.
"""

from .conjugate_gradient import ConjugateGradient
from .gradient_descent import GradientDescent
from .path import DescentPath, descent_path
from .sgd import SGD

__all__ = ["SGD", "ConjugateGradient", "DescentPath", "GradientDescent", "descent_path"]
