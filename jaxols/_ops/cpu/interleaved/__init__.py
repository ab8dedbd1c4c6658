"""The fused solve for `LANES` small float32 elements at once, with one element in each lane.

The rows of a small matrix fill only a vector or two, so `solve.py` spends most of its time starting
loops. Here every instruction serves `LANES` elements, and no lane affects another. This covers a
matrix that needs no pivoting and has at most one dependence. Any other goes on in `solve.py`.
"""

from .kernel import interleaved_normal_equations
from .layout import get_scratch_size

__all__ = ["get_scratch_size", "interleaved_normal_equations"]
