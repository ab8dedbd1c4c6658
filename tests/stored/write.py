"""Writes one of everything that users store: `cd tests && python -m stored.write stored/FORMAT`.

Run it with the first release of each stored format, and never regenerate its output. The tests
find every numbered directory. For a new kind of object, add a generator to `GENERATORS`, and test
it with `parametrize_loaders(since=FORMAT)`.
"""

import pickle
import sys
import types
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jaxols
from jaxols.frame import ols
from jaxols.sklearn import ElasticNet, KernelRidge, Lasso, LassoCV, LinearRegression, Ridge, RidgeCV

from . import optimizer

ROWS = np.arange(24)
X = np.stack([ROWS % 7, ROWS**2 % 11, ROWS / 4 + 100], 1)
Y = X @ [1, -2, 0.5] + 3 + (ROWS * 5 % 13 - 6) / 4
WEIGHTS = 1 + ROWS % 3 / 2
TABLE = pd.DataFrame(
    {"y": Y, "u": X[:, 0], "v": X[:, 1], "w": WEIGHTS, "g": [*"abc"] * 8, "id": ROWS // 6}
)
SEEN = slice(16)  # The other rows are for `merge` and `partial_fit`.
RIDGES = [0.1, 3.0, 100.0]
FORMULA = "y ~ center(u) + np.log(v + 1) + g + C(id)"
LASSOS = [400.0, 60.0, 1.0]
BOUNDS = (-1.5, 5.0)
FOLD_COUNT = 4
KERNEL = (X - X[0]) @ (X - X[0]).T  # With an intercept, equivalent to ridge regression on `X`.
TARGETS = pd.DataFrame({"y": Y, "z": Y[::-1]})
# The arguments of `results.exported`, by the names of their pickles.
EXPORTED_ARGUMENTS = [
    "labelled_fit",
    "inference",
    "wald",
    "ridge_path",
    "lasso_path",
    "kernel_path",
    "descent_path",
    "moments",
]


def generate_format_1_objects():
    rows, y = X[SEEN], Y[SEEN]
    yield "fit", jaxols.fit(rows, y)
    yield "fits", jaxols.grouped(X, Y, ROWS % 2)
    yield "descent", jaxols.fit(rows, y, solver=jaxols.GradientDescent())
    yield "descent_path", jaxols.descent_path(rows, y, 3, step_size=1e-6)
    yield "moments", jaxols.Moments.of(rows, y)
    yield "inference", jaxols.infer(rows, y, weights=WEIGHTS[SEEN], cov=jaxols.HC(3))
    yield "clustered", jaxols.infer(rows, y, cov=jaxols.Cluster(ROWS[SEEN] % 5))
    yield "wald", jaxols.infer(rows, y).f_test
    yield "ridge_path", jaxols.ridge_path(rows, y, RIDGES)
    yield "wide_ridge_path", jaxols.ridge_path(rows[:3], y[:3], RIDGES)
    yield "status", jaxols.Status.INACCURATE
    with jax.enable_x64(True):
        yield "moments64", jaxols.Moments.of(rows, y)
    yield "linear_regression", LinearRegression().fit(rows, y)
    yield "linear_regression32", LinearRegression().fit(rows.astype("f4"), y)
    yield "wide_linear_regression", LinearRegression().fit(np.eye(3, 300), y[:3])
    yield "ridge", Ridge(3.0).fit(TABLE[["u", "v"]][SEEN], y)
    yield "ridge_cv", RidgeCV(RIDGES).fit(rows, y)
    formula = ols(FORMULA, TABLE, weights="w")
    yield "formula", formula
    yield "formula_fit", formula.fit
    yield "summary", formula.summary()


def generate_format_2_results():
    rows, y, table, kernel = X[SEEN], Y[SEEN], TABLE[["u", "v"]][SEEN], KERNEL[SEEN, SEEN]
    yield "labelled_fit", jaxols.fit(table, TARGETS[SEEN])
    yield "lasso_fit", jaxols.fit(rows, y, lasso=LASSOS[1])
    yield "bounded_fit", jaxols.fit(rows, y, bounds=BOUNDS)
    yield "kernel_fit", jaxols.fit_kernel(kernel, y, ridge=RIDGES[1])
    yield "lasso_path", jaxols.lasso_path(rows, y, LASSOS, folds=FOLD_COUNT)
    yield "kernel_path", jaxols.kernel_path(kernel, y, RIDGES)
    yield "k_fold_ridge_path", jaxols.ridge_path(rows, y, RIDGES, folds=FOLD_COUNT)
    yield "batched_moments", jax.vmap(jaxols.Moments.of)(X.reshape(3, 8, 3), Y.reshape(3, 8))
    yield "labelled_moments", jaxols.Moments.of(table, TARGETS[SEEN])
    yield "lasso", Lasso(2.0).fit(rows, y)
    yield "elastic_net", ElasticNet(2.0, l1_ratio=0.3).fit(rows, y)
    yield "lasso_cv", LassoCV(alphas=5, cv=FOLD_COUNT).fit(rows, y)
    yield "kernel_ridge", KernelRidge(0.5, kernel="rbf", gamma=0.02).fit(table, y)


def generate_solvers():
    yield "solver_normal_equations", jaxols.NormalEquations()
    yield "solver_normal_equations_rtol", jaxols.NormalEquations(rtol=1e-6)
    yield "solver_qr", jaxols.QR()
    yield "solver_svd", jaxols.SVD()
    yield "solver_gradient_descent", jaxols.GradientDescent(1e-4, 5000, momentum=False)
    yield "solver_conjugate_gradient", jaxols.ConjugateGradient(1e-4, 50)
    plain = types.SimpleNamespace(init=optimizer.init_state, update=optimizer.compute_update)
    # The key is a NumPy array, since the pickle of a JAX array depends on JAX's private modules.
    yield "solver_sgd", jaxols.SGD(plain, np.uint32([0, 7]), batch_size=16, epochs=500, rtol=1e-3)


def generate_covariances():
    yield "covariance_classical", jaxols.Classical()
    yield "covariance_hc", jaxols.HC(1)
    yield "covariance_newey_west", jaxols.NeweyWest(2, small_sample=False)
    yield "covariance_cluster", jaxols.Cluster(ROWS[SEEN] % 5, small_sample=False)
    yield "covariance_cluster_two_way", jaxols.Cluster(ROWS[SEEN] % 5, ROWS[SEEN] // 4)
    yield "covariance_cluster_series", jaxols.Cluster(TABLE.id[::-1])
    yield "covariance_cluster_column", jaxols.Cluster("id")


def generate_warnings():
    with warnings.catch_warnings(record=True, action="always") as records:
        jaxols.fit(X[SEEN], Y[SEEN], solver=jaxols.GradientDescent(max_steps=1))
    [warning] = [record.message for record in records if record.category is jaxols.FitWarning]
    yield "fit_warning", warning


GENERATORS = [
    generate_format_1_objects,
    generate_format_2_results,
    generate_solvers,
    generate_covariances,
    generate_warnings,
]


def fit_weighted_ridge(X, y, weights):
    return jaxols.fit(X, y, weights=weights, ridge=RIDGES[1])


def evaluate_results(results):
    """Return `results`, and values that depend on the meaning of their private fields."""
    return results, {
        "mean_interval": results["inference"].mean_interval(np.float32(X)),
        "ridge_coef": results["ridge_path"].coef,
        "best_lasso": results["lasso_path"].best_lasso(),
        "decayed_moments": results["moments"].decay(0.5),
    }


def export_functions(objects):
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Omit this machine's file paths.
    arrays = [np.float32(array) for array in (X, Y, WEIGHTS)]
    results = {name: objects[name] for name in EXPORTED_ARGUMENTS}
    for name, function, arguments in [
        ("fit", fit_weighted_ridge, arrays),
        ("results", evaluate_results, [results]),
    ]:
        yield name, jax.export.export(jax.jit(function), platforms=["cpu", "cuda"])(*arguments)


def write_files(output_directory):
    output_directory.mkdir()  # Fails if it exists, so that a released format is never overwritten.
    objects = {name: value for generate in GENERATORS for name, value in generate()}
    for name, value in objects.items():
        (output_directory / f"{name}.pickle").write_bytes(pickle.dumps(value))
    for name, exported in export_functions(objects):
        (output_directory / f"{name}.exported").write_bytes(exported.serialize())


if __name__ == "__main__":
    write_files(Path(sys.argv[1]))
