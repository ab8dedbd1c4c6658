"""Batches whose members differ in difficulty, or share their `X`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxols

from .. import fits
from ..harness import JAXOLS, Case, prepare_jitted

CLEAN = "jaxols, no hard members"
NORMAL_EQUATIONS = fits.NORMAL_EQUATIONS


def make_one_percent_hard(shape, dtype):
    clean = fits.make_data(shape, dtype)
    return fits.make_data(shape, dtype, hard=0.01) | {"clean_X": clean["X"], "clean_y": clean["y"]}


def fit_coef(X, y, weights=None, ridge=None):
    return jaxols.fit(X, y, weights=weights, **({} if ridge is None else {"ridge": ridge})).coef


def solve_normal_equations(X, y, weights=None, ridge=0, xp=jnp):
    X = xp.column_stack([X, xp.ones_like(y)])
    left = X.T if weights is None else X.T * weights
    penalty = xp.diag(xp.arange(X.shape[1]) < X.shape[1] - 1) * ridge
    with jax.default_matmul_precision("highest"):
        return xp.linalg.solve(left @ X + penalty, left @ y)[:-1]


def make_varied_data(name, count, n, p):
    """One data set, with `count` values of the argument `name`."""
    rng, arrays = np.random.default_rng(0), fits.make_data((n, p), "float32")
    draw = {
        "y": lambda: arrays["y"] + rng.standard_normal((count, n), np.float32),
        "weights": lambda: rng.poisson(1, (count, n)),
        "ridge": lambda: np.geomspace(1e-3, n, count),
    }
    arrays[name] = draw[name]().astype("float32")
    fixed = {key: arrays[key].astype(float) for key in ("X", "y")}
    expected = [
        solve_normal_equations(**fixed | {name: value}, xp=np)
        for value in arrays[name][:10].astype(float)
    ]
    return arrays | {"expected": np.array(expected)}


def prepare_vmap(name, solve):
    def run(**arrays):
        return jax.vmap(lambda value: solve(**arrays | {name: value}))(arrays[name])

    return prepare_jitted(run)


def compute_leading_error(actual, expected):
    return np.linalg.norm(actual[: len(expected)] - expected) / np.linalg.norm(expected)


CASES = [
    Case(
        f"{fits.format_title(shape)}, 1% hard",
        dtype,
        functools.partial(make_one_percent_hard, shape, dtype),
        {
            JAXOLS: prepare_jitted(lambda X, y, **_: jax.vmap(fit_coef)(X, y)),
            CLEAN: prepare_jitted(
                lambda clean_X, clean_y, **_: jax.vmap(fit_coef)(clean_X, clean_y)
            ),
        },
        against=(CLEAN,),
    )
    for shape, dtype in [((8191, 128, 8), "float32")]
] + [
    Case(
        f"{count:,} values of {name} for {fits.format_title((n, p))}",
        "float32",
        functools.partial(make_varied_data, name, count, n, p),
        {
            JAXOLS: prepare_vmap(name, fit_coef),
            NORMAL_EQUATIONS: prepare_vmap(name, solve_normal_equations),
        },
        error=compute_leading_error,
    )
    for name, count, n, p in [
        ("y", 1000, 20_011, 31),
        ("ridge", 100, 200_003, 31),
        ("weights", 20_011, 200, 5),
    ]
]
