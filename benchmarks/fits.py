"""Data and contenders for plain fits.

Every contender fits an intercept. The peers get their column of ones before the clock starts, and
return only the coefficients. jaxols returns its whole `Fit`.
"""

import functools
import importlib.util
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxols

from .activations import activations
from .harness import JAXOLS, LIMIT, STABLE, UNGUARDED, Case, prepare_jitted, prepare_plain

NORMAL_EQUATIONS = "normal equations, JAX"
QR, JNP, TORCH = "lineax QR", "jnp.linalg.lstsq", "torch gels"
# A child process loads only its own peer, whose threads could disturb the others.
import_lazily = importlib.import_module

# By path, since any installed package named `tests` would hide that directory.
_spec = importlib.util.spec_from_file_location(
    "kinds", Path(__file__).parents[1] / "tests/data_generators.py"
)
kinds = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(kinds)
KINDS = kinds.gaussian, kinds.correlated, kinds.layer_normalised, kinds.tabular, activations


def make_columns(rng, shape, kind=kinds.correlated):
    """The members of a batch are consecutive rows of one data set."""
    return kind(rng, int(np.prod(shape[:-1])), shape[-1]).reshape(shape)


def make_data(shape, dtype, kind=kinds.correlated, targets=(), hard=0.0, ridge=0.0):
    """A fraction `hard` of the batch elements get two nearly equal columns."""
    rng = np.random.default_rng(0)
    *batch, _, p = shape
    X = make_columns(rng, shape, kind)
    if hard:
        members = slice(None, None, round(1 / hard))
        X[members, :, 1] = X[members, :, 0] + 1e-3 * X[members, :, 1]
    spreads = X.reshape(-1, p)[:5000].std(0)[:, None]
    y = X @ (rng.normal(size=(*batch, p, *(targets or [1]))) / spreads)
    y += y.std() * rng.standard_normal(y.shape, np.float32) / 2 + 1
    X, y = X.astype(dtype, copy=False), y.astype(dtype, copy=False)
    expected = solve_reference(X, y, ridge, kinds.dependence(kind, p))
    return {"X": X, "y": y if targets else y[..., 0], "expected": expected}


def solve_reference(X, y, ridge=0.0, null=None):
    """Float64 normal equations, refined once. The answer has no part along `null`, if given."""
    X, y = (a - a.mean(-2, float, keepdims=True) for a in (X, y))
    wide = X.shape[-2] <= X.shape[-1]
    gram = X @ X.mT if wide else X.mT @ X
    gram += ridge * np.eye(gram.shape[-1])
    sizes = np.sqrt(gram.diagonal(0, -2, -1))[..., None]
    basis = np.eye(gram.shape[-1]) / np.where((sizes == 0) | wide, 1, sizes)
    if null is not None:
        basis = np.linalg.svd(null[:, None])[0][:, 1:]
    inverse = basis @ np.linalg.pinv(basis.mT @ gram @ basis, 1e-14, hermitian=True) @ basis.mT
    if wide:
        dual = inverse @ y
        return X.mT @ (dual + inverse @ (y - X @ (X.mT @ dual) - ridge * dual))
    coef = inverse @ (X.mT @ y)
    return coef + inverse @ (X.mT @ (y - X @ coef) - ridge * coef)


def compute_median_error(actual, expected):
    """Of the slopes, in the median member. A peer's intercept comes after them."""
    actual = np.reshape(actual, (*expected.shape[:-2], -1, expected.shape[-1]))[
        ..., : expected.shape[-2], :
    ]
    errors = np.linalg.norm(actual - expected, axis=(-2, -1)) / np.linalg.norm(
        expected, axis=(-2, -1)
    )
    return np.median(np.nan_to_num(errors, nan=np.inf))


def add_ones_column(prepare):
    """For a contender that has no intercept of its own."""
    return lambda X, y: prepare(X=np.insert(X, X.shape[-1], 1, axis=-1), y=y)


def solve_by_qr(X, y):
    lx = import_lazily("lineax")

    def solve(y):
        return lx.linear_solve(lx.MatrixLinearOperator(X), y, lx.QR(), throw=False).value

    return solve(y) if y.ndim == 1 else jax.vmap(solve, 1, 1)(y)


def solve_normal_equations(X, y):
    y = y.reshape(len(X), -1)
    if len(X) < X.shape[1]:
        return X.T @ jax.scipy.linalg.solve(X @ X.T, y, assume_a="pos")
    return jax.scipy.linalg.solve(X.T @ X, X.T @ y, assume_a="pos")


def _prepare_torch(X, y):
    torch = import_lazily("torch")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    X, y = (torch.from_numpy(a).to(device) for a in (X, y.reshape(*X.shape[:-1], -1)))

    def run():
        solution = torch.linalg.lstsq(X, y, driver="gels").solution
        if device == "cuda":
            torch.cuda.synchronize()
        return solution

    return run


def use_highest_precision(function, batched):
    def run_at_highest_precision(X, y):
        with jax.default_matmul_precision("highest"):
            return (jax.vmap(function) if batched else function)(X, y)

    return run_at_highest_precision


@functools.cache
def get_contenders(batched):
    return {
        JAXOLS: prepare_jitted(use_highest_precision(jaxols.fit, batched)),
        QR: add_ones_column(prepare_jitted(use_highest_precision(solve_by_qr, batched))),
        TORCH: add_ones_column(_prepare_torch),
        NORMAL_EQUATIONS: add_ones_column(
            prepare_jitted(use_highest_precision(solve_normal_equations, batched))
        ),
    }


def format_shape(shape):
    size = f"{shape[-2]:,} x {shape[-1]:,}"
    return size if len(shape) == 2 else f"{shape[0]:,} fits of {size}"


def format_kind(kind):
    return kind.__name__.replace("_", " ")


def format_title(shape, kind=kinds.correlated):
    return f"{format_shape(shape)}, {format_kind(kind)}"


def make_case(shape, dtype="float32", kind=kinds.correlated, targets=(), gpu=False):
    """A plain fit. The unguarded peers take as long on any kind of data, so they run on one."""
    entries, batched = dict(get_contenders(len(shape) > 2)), len(shape) > 2
    if gpu:
        entries[JNP] = add_ones_column(
            prepare_jitted(use_highest_precision(jnp.linalg.lstsq, batched))
        )
    elif kind is not kinds.correlated:
        del entries[NORMAL_EQUATIONS]
    elif not batched and 100 < shape[1] < shape[0]:
        entries[LIMIT] = prepare_plain(lambda X, y: X.T @ X)
    return Case(
        format_shape(shape) + (f", {targets[0]:,} targets" if targets else ""),
        dtype,
        functools.partial(make_data, shape, dtype, kind, targets),
        entries,
        against=(STABLE, UNGUARDED, LIMIT),
        fragile=(NORMAL_EQUATIONS,),
        kind=format_kind(kind),
        sliced=tuple(
            name for name in entries if gpu and batched and name not in (JAXOLS, NORMAL_EQUATIONS)
        ),
        error=compute_median_error,
    )


def make_cases_for_all_kinds(*shapes):
    dtypes = "float32", "float64"
    return [make_case(shape, dtype, kind) for dtype in dtypes for shape in shapes for kind in KINDS]
