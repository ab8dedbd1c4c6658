"""One small fit, where the cost of a call is everything, and `lstsq` with all four results."""

import functools

import jax
import jax.numpy as jnp

import jaxols

from .. import fits
from ..fits import JNP, add_ones_column, import_lazily
from ..harness import JAXOLS, Case, prepare_jitted, prepare_plain


def prepare_eager(function):
    def prepare(X, y):
        X, y = jax.device_put((X, y))
        return lambda: function(X, y)

    return prepare


def fit_sklearn(X, y):
    return import_lazily("sklearn.linear_model").LinearRegression().fit(X, y).coef_


def make_case(shape, note, contenders):
    make = functools.partial(fits.make_data, shape, "float32")
    return Case(
        f"{fits.format_title(shape)}, {note}",
        "float32",
        make,
        contenders,
        error=fits.compute_median_error,
    )


JNP_IN_JIT = add_ones_column(prepare_jitted(lambda X, y: jnp.linalg.lstsq(X, y)))
LSTSQ = {
    JAXOLS: add_ones_column(prepare_eager(jaxols.lstsq)),
    JNP: add_ones_column(prepare_eager(jnp.linalg.lstsq)),
}
CASES = [
    make_case((101, 5), "jitted", {JAXOLS: prepare_jitted(jaxols.fit), JNP: JNP_IN_JIT}),
    make_case(
        (101, 5),
        "eager",
        {JAXOLS: prepare_plain(jaxols.fit), "scikit-learn": prepare_plain(fit_sklearn)},
    ),
    make_case((100_003, 27), "eager lstsq", LSTSQ),
]
