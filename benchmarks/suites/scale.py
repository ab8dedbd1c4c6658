"""Rolling windows, groups and streams."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxols

from ..fits import import_lazily, make_columns
from ..harness import JAXOLS, Case, compute_relative_error, prepare_jitted, prepare_plain

ROWS, COLUMNS, WINDOW, GROUPS = 250_007, 4, 250, 2003
CHECKED = slice(WINDOW - 1, None, 997)
POLARS = "polars-ols"


def _make_rows(walk=False):
    rng = np.random.default_rng(0)
    X = make_columns(rng, (ROWS, COLUMNS))
    noise = rng.standard_normal(ROWS)
    if walk:
        X = 1000 + X.cumsum(0)
    return X, X @ rng.standard_normal(COLUMNS) + 1 + noise


def _solve_slopes(X, y):
    return np.linalg.lstsq(X - X.mean(0), y - y.mean())[0]


def _make_window_data(walk):
    X, y = _make_rows(walk)
    spans = (slice(end + 1 - WINDOW, end + 1) for end in range(ROWS)[CHECKED])
    return {
        "X": X,
        "y": y,
        "expected": np.array([_solve_slopes(X[rows], y[rows]) for rows in spans]),
    }


def _make_group_data():
    X, y = _make_rows()
    groups = np.random.default_rng(1).integers(GROUPS, size=ROWS)
    members = np.split(np.argsort(groups), np.bincount(groups).cumsum()[:-1])
    expected = np.array([_solve_slopes(X[rows], y[rows]) for rows in members])
    return {"X": X, "y": y, "groups": groups, "expected": expected}


def _prepare_polars(X, y, groups=None):
    pl = import_lazily("polars")
    import_lazily("polars_ols")
    names = [f"x{j}" for j in range(COLUMNS)]
    frame = pl.DataFrame(X, names).with_columns(y=y, group=0 if groups is None else groups)
    model, options = pl.col("y").least_squares, {"add_intercept": True, "mode": "coefficients"}

    def run():
        if groups is None:
            fits = model.rolling_ols(*names, window_size=WINDOW, min_periods=WINDOW, **options)
            actual = frame.select(fits.alias("fit"))
        else:
            fits = model.ols(*names, **options).first().alias("fit")
            actual = frame.group_by("group").agg(fits).sort("group")
        return actual["fit"].struct.unnest().select(names).to_numpy()

    return run


def _make_rolling_case(note, walk):
    contenders = {
        JAXOLS: prepare_jitted(lambda X, y: jaxols.rolling(X, y, WINDOW)),
        POLARS: _prepare_polars,
    }
    return Case(
        f"Rolling, {ROWS:,} x {COLUMNS}, window {WINDOW}{note}",
        "float64",
        functools.partial(_make_window_data, walk),
        contenders,
        error=lambda actual, expected: compute_relative_error(actual[CHECKED], expected),
    )


def _make_stream_tile():
    """A thirtieth of the stream. The contenders repeat it, which leaves the answer as it is."""
    rng = np.random.default_rng(0)
    X = make_columns(rng, (100_000, 32)).astype("float32")
    y = X @ rng.standard_normal(32, np.float32) + 3 * rng.standard_normal(len(X), np.float32)
    return {"X": X, "y": y, "expected": _solve_slopes(X.astype(float), y.astype(float))}


def _repeat_rows(prepare):
    return lambda X, y: prepare(X=np.tile(X, (30, 1)), y=np.tile(y, 30))


def _fit_stream(X, y):
    starts = range(0, len(X), 100_000)
    return jaxols.fit_stream((X[i : i + 100_000], y[i : i + 100_000]) for i in starts)


def _prepare_scan_gradient(summarise, merge, solve):
    """The gradient, in `y`, of the squared coefficients of a summary that `scan` carries."""

    def loss(X, y):
        def step(past, rows):
            return merge(past, summarise(*rows)), None

        return (solve(jax.lax.scan(step, summarise(X[0, :0], y[0, :0]), (X, y))[0]) ** 2).sum()

    return prepare_jitted(lambda X, y: jax.grad(loss, 1)(X, y))


def _compute_plain_sums(X, y):
    X = jnp.pad(X, ((0, 0), (0, 1)), constant_values=1)
    return X.T @ jnp.column_stack([X, y])


def _make_chunks():
    rng = np.random.default_rng(0)
    X = make_columns(rng, (201, 64, 16)).astype("float32")
    y = X.sum(-1) + rng.standard_normal(X.shape[:2], np.float32)
    A = (X - X.mean((0, 1), float)).reshape(-1, 16)
    slopes = _solve_slopes(A, y.ravel().astype(float))
    return {"X": X, "y": y, "expected": 2 * A @ np.linalg.solve(A.T @ A, slopes)}


SCAN = {
    JAXOLS: _prepare_scan_gradient(
        jaxols.Moments.of, jaxols.Moments.merge, lambda total: total.fit().coef
    ),
    "unguarded sums, JAX": _prepare_scan_gradient(
        _compute_plain_sums, jnp.add, lambda sums: jnp.linalg.solve(sums[:, :-1], sums[:, -1])[:-1]
    ),
}
FIT_ON_HOST = "fit, rows in host memory"
CASES = [
    _make_rolling_case(", correlated", False),
    _make_rolling_case(", random walks", True),
    Case(
        f"Grouped, {ROWS:,} x {COLUMNS}, correlated, {GROUPS:,} groups",
        "float64",
        _make_group_data,
        {
            JAXOLS: prepare_jitted(lambda X, y, groups: jaxols.grouped(X, y, groups, GROUPS)),
            POLARS: _prepare_polars,
        },
    ),
    Case(
        "Gradient of a scan of Moments, 201 chunks of 64 x 16, correlated",
        "float32",
        _make_chunks,
        SCAN,
    ),
    Case(
        "Streaming 3,000,000 x 32, correlated, from host memory",
        "float32",
        _make_stream_tile,
        {
            JAXOLS: _repeat_rows(prepare_plain(_fit_stream)),
            FIT_ON_HOST: _repeat_rows(prepare_plain(jaxols.fit)),
        },
    ),
]
