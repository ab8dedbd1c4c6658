"""Seeded operands for the primitives, and the same arithmetic in NumPy's extended precision."""

import functools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxols._arrays import UNIT_ROUNDOFF
from jaxols._linalg.extended import DoubleDouble
from jaxols._ops.cross_products import compute_cross_products
from jaxols._ops.extended_products import compute_extended_products
from jaxols._ops.records import Rows, Transform
from jaxols._ops.residual_products import compute_residual_products
from jaxols._ops.row_gap import measure_row_gap
from jaxols._solvers.direct.attempt import get_tolerances, solve_normal_equations

DTYPES = np.float32, np.float64, jnp.bfloat16, np.float16
WEIGHTINGS = "unweighted", "weights", "mask"
EXTENDED_ROUNDOFF = np.finfo(np.longdouble).eps / 2
# XLA then compiles the code around a kernel, or a reference, in less time.
COMPILER_OPTIONS = {"xla_backend_optimization_level": 0}
requires_longdouble = pytest.mark.skipif(
    EXTENDED_ROUNDOFF >= UNIT_ROUNDOFF, reason="longdouble is no more precise than float64"
)


class Case(NamedTuple):
    n: int
    p: int
    k: int = 1
    dtype: Any = np.float32  # Of `X`.
    weighting: str = "unweighted"
    intercept: bool = True
    is_scaled: bool = False

    def __str__(self):
        flags = ["no_intercept"] * (not self.intercept) + ["scaled"] * self.is_scaled
        shape = f"{self.n}x{self.p}x{self.k}"
        return "-".join([shape, np.dtype(self.dtype).name, self.weighting, *flags])


def draw_cases(shapes, seed):
    """A `Case` for each `(n, p, k)`. Twelve in a row cover each pair of dtype and weighting."""
    flags = (np.random.default_rng(seed).random((len(shapes), 2)) < [0.75, 0.4]).tolist()
    return [
        Case(*shape, DTYPES[i % 4], WEIGHTINGS[i % 3], *flags[i]) for i, shape in enumerate(shapes)
    ]


def make_rows(rng, case):
    """Well-conditioned rows with nonzero means. Rows of weight zero hold NaN or infinity."""
    n, p, k = case[:3]
    X = rng.normal(size=(n, p)) + rng.uniform(-2, 2, p)
    y = np.einsum("np,pk->nk", X, rng.normal(size=(p, k))) + rng.normal(3, 1, (n, k))
    target_dtype, weights = np.float64 if case.dtype == np.float64 else np.float32, None
    if case.weighting != "unweighted":
        weights = rng.permutation(n) % 5 != 1
        X[~weights], y[~weights] = rng.choice([np.nan, np.inf], (2, (~weights).sum(), 1))
        if case.weighting == "weights":
            weights = (weights * 2 ** rng.uniform(-3, 3, n)).astype(target_dtype)
    return Rows(X.astype(case.dtype), y.astype(target_dtype), weights)


def make_transform(rng, case):
    shifts = [rng.normal(size=size) * case.intercept for size in (case.p, case.k)]
    scales = [2.0 ** rng.integers(-3, 4, size) for size in (case.p, case.k)]
    return Transform(*shifts, *scales) if case.is_scaled else Transform(*shifts)


def make_unknowns(rng, case, is_double):
    """A random `z`, whose first row is zero if there is no intercept."""
    z = rng.normal(size=(case.p + 1, case.k))
    z[0] *= case.intercept
    return DoubleDouble(z, z * rng.uniform(-0.5, 0.5, z.shape) * UNIT_ROUNDOFF) if is_double else z


def make_operands(rng, case):
    z = make_unknowns(rng, case, case.dtype == np.float64)
    return make_rows(rng, case), make_transform(rng, case), z


def make_gram(rng, m, dependent=(), zero=()):
    """Return `(gram, noise)`. Each `dependent` column is the sum of the first two.

    The columns are integers times powers of two, so `gram` and its dependences are exact.
    """
    columns = rng.integers(-100, 101, (2 * m + 5, m)).astype(float)
    columns[:, list(dependent)] = columns[:, :2].sum(1, keepdims=True)
    columns[:, list(zero)] = 0
    columns *= 2.0 ** rng.integers(-8, 9, m)
    gram = columns.T @ columns
    return gram, (m + 8) * UNIT_ROUNDOFF * np.diag(gram)


def make_growing_gram(rng, m):
    """Return `(gram, noise)` for columns that end in `a`, `1024 * a + b` and `b`.

    Elimination in order writes `b` with terms 1024 times its size, and so must restart.
    """
    columns = rng.integers(-100, 101, (2 * m + 5, m)).astype(float)
    columns[:, -2] = 1024 * columns[:, -3] + columns[:, -1]
    gram = columns.T @ columns
    return gram, (m + 8) * UNIT_ROUNDOFF * np.diag(gram)


def stack_trees(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def get_element(tree, index):
    return jax.tree.map(lambda a: np.asarray(a)[index], tree)


def to_extended(a):
    if isinstance(a, DoubleDouble):
        return to_extended(a.high) + to_extended(a.low)
    return np.asarray(a).astype(float).astype(np.longdouble)


def transform_rows(rows, transform, convert=to_extended):
    """Return `[1, X]`, `y` and the weights of the rows that count, scaled and shifted."""
    weights = np.ones(len(rows.X)) if rows.weights is None else rows.weights.astype(float)
    X, y, weights = (convert(a[weights != 0].astype(float)) for a in (rows.X, rows.y, weights))
    if transform.scale_x is not None:
        X, y = X * convert(transform.scale_x), y * convert(transform.scale_y)
    X, y = X - convert(np.asarray(transform.shift_x)), y - convert(np.asarray(transform.shift_y))
    return np.hstack([convert(np.ones((len(X), 1))), X]), y, weights


def weight_rows(rows, transform):
    """Return `A` and the weighted `y`, as `_ops/records.py` defines them, in longdouble."""
    columns, y, weights = transform_rows(rows, transform)
    return np.sqrt(weights)[:, None] * columns, np.sqrt(weights)[:, None] * y


def compute_norms(matrix):
    return np.sqrt((matrix**2).sum(0))


def sum_products(rows, transform=None, intercept=True):
    return compute_cross_products(rows, transform, intercept=intercept, devices=1)


def sum_precisely(rows, transform):
    return compute_extended_products(rows, transform, devices=1)


def solve_rows(rows, products=None, ridge=None, z=None, intercept=True, invert=True):
    """`solve_normal_equations` with the tolerances of a fit, and every target active."""
    is_active = None if z is None else np.ones(rows.y.shape[1], bool)
    options = dict(tolerances=get_tolerances(rows.y.dtype, rows.X.shape[1]), invert=invert)
    return solve_normal_equations(
        rows, products, ridge, z, is_active, intercept=intercept, **options
    )


def multiply_residual(rows, transform, z):
    return compute_residual_products(rows, transform, z, np.ones(rows.X.shape[1] + 1), devices=1)


def measure_gap(rows, transform, intercept=True):
    direction = transform.shift_x
    operands = rows.X, rows.weights, transform.scale_x, direction, abs(direction) / 8
    return measure_row_gap(*operands, intercept=intercept, devices=1)


# Each takes `(rows, transform, z)`.
ROW_OPERATIONS = {
    "cross_products": lambda rows, transform, z: sum_products(rows),
    "given_transform": lambda rows, transform, z: sum_products(rows, transform),
    "extended_products": lambda rows, transform, z: sum_precisely(rows, transform),
    "residual_products": multiply_residual,
    "row_gap": lambda rows, transform, z: measure_gap(rows, transform),
    "solve": lambda rows, transform, z: solve_rows(rows),
    "stored_products": lambda rows, transform, z: solve_rows(rows, sum_products(rows)),
    "correction": lambda rows, transform, z: solve_rows(rows, z=z),
}


def jit_unoptimized(function):
    return jax.jit(function, compiler_options=COMPILER_OPTIONS)


def find_kernel_calls(program_text):
    return set(re.findall(r"custom_call @(jaxols_\w+)", program_text))


def run_kernel(function, *args, **options):
    """Return `function(*args, **options)` in NumPy arrays, from a program that calls a kernel."""
    lowered = jax.jit(functools.partial(function, **options)).lower(*args)
    assert find_kernel_calls(lowered.as_text())
    return jax.device_get(lowered.compile(COMPILER_OPTIONS)(*args))


def assert_within(actual, expected, bound, name=""):
    """Assert `abs(actual - expected) <= bound` for each entry. NaN fails."""
    assert np.shape(actual) == np.shape(expected), name
    np.testing.assert_array_less(
        np.nan_to_num(np.abs(actual - expected), nan=np.inf, posinf=np.inf).astype(float),
        np.nextafter(np.broadcast_to(bound, np.shape(actual)).astype(float), np.inf),
        err_msg=name,
    )


def assert_identical(actual, expected):
    """Assert that two pytrees hold equal arrays, with no NaN."""
    leaves = jax.tree.leaves_with_path(actual)
    for (path, a), b in zip(leaves, jax.tree.leaves(expected), strict=True):
        name = jax.tree_util.keystr(path)
        np.testing.assert_array_equal(np.asarray(a), np.asarray(b), err_msg=name, strict=True)
        assert not np.isnan(a).any(), name
