"""Correct digits on NIST's linear data sets: `JAXOLS_NIST_DIR=... python -m benchmarks.nist`.

Each score is that of the worst coefficient, against the exact solution of the rounded data.
"""

import functools
import sys
import warnings

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import scipy.linalg
import statsmodels.api
from sklearn.linear_model import LinearRegression

import jaxols
from tests import exact, nist


def add_ones_column(solve):
    """A peer that has no intercept gets a column of ones."""

    def fit(X, y, intercept):
        actual = solve(np.column_stack([X, np.ones_like(y)]) if intercept else X, y)
        return actual if intercept else np.append(actual, 0)

    return fit


def fit_with_jaxols(X, y, intercept, rtol=None):
    fit = jaxols.fit(X, y, intercept=intercept, solver=jaxols.NormalEquations(rtol))
    return np.append(fit.coef, fit.intercept)


def fit_with_sklearn(X, y, intercept):
    model = LinearRegression(fit_intercept=intercept).fit(X, y)
    return np.append(model.coef_, model.intercept_)


def solve_with_lineax(X, y):
    operator = lineax.MatrixLinearOperator(jnp.asarray(X))
    return lineax.linear_solve(operator, jnp.asarray(y), lineax.QR(), throw=False).value


SOLVERS = {
    "jaxols": fit_with_jaxols,
    "jaxols, `rtol=0`": functools.partial(fit_with_jaxols, rtol=0),
    "NumPy": add_ones_column(lambda X, y: np.linalg.lstsq(X, y)[0]),
    "SciPy": add_ones_column(lambda X, y: scipy.linalg.lstsq(X, y)[0]),
    "`jnp.linalg.lstsq`": add_ones_column(lambda X, y: jnp.linalg.lstsq(X, y)[0]),
    "lineax QR": add_ones_column(solve_with_lineax),
    "scikit-learn": fit_with_sklearn,
    "statsmodels": add_ones_column(lambda X, y: statsmodels.api.OLS(y, X).fit().params),
}


def generate_table(dtype):
    yield f"| {dtype} | {' | '.join(SOLVERS)} |\n|---|" + "--:|" * len(SOLVERS)
    scores = []
    for name in nist.NAMES:
        if (name, dtype) == ("Filip", "float32"):
            continue  # It is singular in float32.
        X, y, certified = nist.load(name, dtype)
        intercept = certified["intercept"]
        expected = np.append(*exact.solve(X, y, intercept=intercept)[:2])
        scores.append(
            [
                nist.count_correct_digits(solve(X, y, intercept), expected)
                for solve in SOLVERS.values()
            ]
        )
        yield f"| {name} | {' | '.join(f'{digits:.1f}' for digits in scores[-1])} |"
    yield f"| **Worst** | {' | '.join(f'**{digits:.1f}**' for digits in np.min(scores, 0))} |\n"


if __name__ == "__main__":
    if not nist.DIRECTORY:
        sys.exit("Set JAXOLS_NIST_DIR to the directory that holds certified.json.")
    warnings.filterwarnings("ignore", message="The design matrix is rank-deficient")
    for dtype in ("float64", "float32"):
        with jax.enable_x64(dtype == "float64"):
            print(*generate_table(dtype), sep="\n")
