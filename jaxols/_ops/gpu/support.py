"""Whether the kernels can run, and for which operands they are faster than the references."""

import functools
import importlib.util
import warnings
from typing import Any

import jax

from ..._arrays import is_double
from ..._execution.tuning import has_fast_float64
from ..._linalg.extended import DoubleDouble
from ..records import Rows
from .configs import MAX_ELIMINATION_COLUMNS, MAX_GRAM_COLUMNS

_MIN_COMPUTE_CAPABILITY = 80
_MAX_SOLVED_TARGETS = 16
_MAX_RESIDUAL_TARGETS = 8  # The kernel reads `X` once for each.


def get_compute_capability() -> int:
    """Return that of the first CUDA device, as 90 for 9.0, or zero if there is none."""
    try:
        return int(jax.devices("cuda")[0].compute_capability.replace(".", ""))
    except RuntimeError:
        return 0


@functools.cache
def is_extra_usable() -> bool:
    if importlib.util.find_spec("jax_triton") is None:
        return False
    try:
        importlib.import_module("jax_triton")
    except (ImportError, AttributeError) as error:  # It imports private modules of JAX.
        message = f"jaxols runs without its GPU kernels, since jax_triton failed to import: {error}"
        warnings.warn(f"{message}. Upgrade jax-triton to match JAX.", RuntimeWarning, stacklevel=1)
        return False
    return True


def are_kernels_available() -> bool:
    return get_compute_capability() >= _MIN_COMPUTE_CAPABILITY and is_extra_usable()


def _count_columns(rows: Rows) -> int:
    return 1 + rows.X.shape[1] + rows.y.shape[1]


def supports_cross_products(rows: Rows, transform: Any, **_: Any) -> bool:
    """Scales are needed only by float64 data at the ends of its range."""
    has_scales = transform is not None and transform.scale_x is not None
    return not has_scales and _count_columns(rows) <= MAX_GRAM_COLUMNS


def supports_residual_products(rows: Rows, z: Any, **_: Any) -> bool:
    """The kernel always works in double-double, which a card with slow float64 cannot afford."""
    is_small = rows.X.shape[1] <= MAX_ELIMINATION_COLUMNS
    is_small &= rows.y.shape[1] <= _MAX_RESIDUAL_TARGETS
    return is_small and (isinstance(z, DoubleDouble) or has_fast_float64())


def supports_factor(gram: Any, **_: Any) -> bool:
    return gram.shape[0] <= MAX_ELIMINATION_COLUMNS


def supports_solve(rows: Rows, products: Any = None, z: Any = None, **_: Any) -> bool:
    """The fused kernels give only the first solution of float32 data."""
    is_small = _count_columns(rows) <= MAX_ELIMINATION_COLUMNS
    is_small &= rows.y.shape[1] <= _MAX_SOLVED_TARGETS
    return is_small and products is None and z is None and not is_double(rows.y.dtype)
