"""The iterative solvers, at equal error.

Each peer is told, untimed, how many steps bring it to the error that jaxols reaches at its
default tolerance. Its columns are centred for it. jaxols has to find its steps for itself, and fits
an intercept too.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxols

from ..fits import format_title, import_lazily, kinds, make_data
from ..harness import JAXOLS, Case, compute_relative_error, prepare_jitted, prepare_plain

NESTEROV = "optax Nesterov, best step and momentum"
LSMR, NORMAL_CG = "lineax LSMR", "lineax Normal(CG)"
# A peer that needs more is timed at this many, and shows a larger error.
MAX_STEPS, MAX_EPOCHS = 300, 12
EPOCHS, BATCH_SIZE = 2, 64


def _make_centred_data(shape, kind=kinds.correlated):
    arrays = make_data(shape, "float32", kind)
    return arrays | {name: arrays[name] - arrays[name].mean(0, float).astype("f4") for name in "Xy"}


def _fit_coef(solver, X, y):
    def coef(X, y):
        return jaxols.fit(X, y, solver=solver).coef

    return coef(X, y) if X.ndim == 2 else jax.vmap(coef)(X, y)


def _count_steps_to_match(iterates, solver, arrays, limit=MAX_STEPS):
    """How many of a peer's `iterates` it takes to come as close as `solver` does."""
    actual = jax.jit(functools.partial(_fit_coef, solver))(arrays["X"], arrays["y"])
    error = max(compute_relative_error(actual, arrays["expected"]), 1e-6)
    for steps, coef in zip(range(1, limit + 1), iterates, strict=False):
        if compute_relative_error(coef, arrays["expected"]) <= error:
            return np.array(steps)
    return np.array(limit)


def _form_normal_equations(arrays):
    X, y = arrays["X"].astype(float), arrays["y"][..., None].astype(float)
    return X.mT @ X, X.mT @ y


def make_descent_data(shape):
    arrays = _make_centred_data(shape)
    gram, rhs = _form_normal_equations(arrays)
    least, largest = np.moveaxis(np.linalg.eigvalsh(gram)[..., [0, -1], None, None], -3, 0)
    # The optimal constants for a quadratic, for each member of a batch.
    root = np.sqrt(3 * largest / least + 1)
    step, momentum = 4 / (3 * largest + least), (root - 2) / (root + 2)

    def iterates():
        coef = trace = np.zeros_like(rhs)
        while True:
            gradient = gram @ coef - rhs
            trace = gradient + momentum * trace
            coef = coef - step * (gradient + momentum * trace)
            yield coef

    steps = _count_steps_to_match(iterates(), jaxols.GradientDescent(), arrays)
    settings = {"step": step[..., 0, 0], "momentum": momentum[..., 0, 0]}
    return arrays | {name: a.astype("float32") for name, a in settings.items()} | {"steps": steps}


def _run_optax_loop(X, y, step, momentum, steps):
    optax = import_lazily("optax")

    def descend(X, y, step, momentum):
        optimizer = optax.sgd(step, momentum, nesterov=True)
        gradient = jax.grad(lambda coef: jnp.sum((X @ coef - y) ** 2) / 2)

        def advance(_, carry):
            updates, state = optimizer.update(gradient(carry[0]), carry[1])
            return optax.apply_updates(carry[0], updates), state

        coef = jnp.zeros(X.shape[1])
        return jax.lax.fori_loop(0, steps, advance, (coef, optimizer.init(coef)))[0]

    with jax.default_matmul_precision("highest"):
        return (descend if X.ndim == 2 else jax.vmap(descend))(X, y, step, momentum)


def make_krylov_data(shape, spread):
    arrays = _make_centred_data(shape, kinds.counts)
    units = np.geomspace(1, spread, shape[1], dtype="float32")
    arrays |= {"X": arrays["X"] * units, "expected": arrays["expected"] / units[:, None]}
    gram, rhs = _form_normal_equations(arrays)

    def iterates():
        """Conjugate gradients. LSMR's errors are never smaller."""
        coef, residual, direction = np.zeros_like(rhs), rhs, rhs
        while True:
            curved, squared = gram @ direction, np.vdot(residual, residual)
            step = squared / np.vdot(direction, curved)
            coef, residual = coef + step * direction, residual - step * curved
            direction = residual + np.vdot(residual, residual) / squared * direction
            yield coef

    return arrays | {"steps": _count_steps_to_match(iterates(), jaxols.ConjugateGradient(), arrays)}


def _prepare_lineax(make, X, y, steps):
    lx = import_lazily("lineax")
    solver = make(lx, {"rtol": 0.0, "atol": 0.0, "max_steps": int(steps)})

    def solve(X, y):
        with jax.default_matmul_precision("highest"):
            return lx.linear_solve(lx.MatrixLinearOperator(X), y, solver, throw=False).value

    return prepare_jitted(solve)(X=X, y=y)


def _build_sgd():
    return jaxols.SGD(import_lazily("optax").sgd(0.03), jax.random.key(0), BATCH_SIZE, EPOCHS)


def _fit_jaxols_sgd(X, y, **_):
    fit = jaxols.fit(X, y, solver=_build_sgd())
    return fit.coef, fit.status


def _build_sklearn_sgd(**options):
    """Averaged, which makes its error far smaller than with its default settings."""
    options |= {"penalty": None, "tol": None, "average": True, "random_state": 0}
    return import_lazily("sklearn.linear_model").SGDRegressor(**options)


def make_sgd_data(shape):
    arrays = _make_centred_data(shape, kinds.counts)
    X, y = arrays["X"], arrays["y"]
    iterates = (
        _build_sklearn_sgd(max_iter=epochs).fit(X, y).coef_ for epochs in itertools.count(1)
    )
    return arrays | {"epochs": _count_steps_to_match(iterates, _build_sgd(), arrays, MAX_EPOCHS)}


def _prepare_jaxols(solver):
    return lambda X, y, **_: prepare_jitted(functools.partial(_fit_coef, solver))(X=X, y=y)


def _make_descent_case(shape):
    return Case(
        f"GradientDescent, {format_title(shape)}",
        "float32",
        functools.partial(make_descent_data, shape),
        {
            JAXOLS: _prepare_jaxols(jaxols.GradientDescent()),
            NESTEROV: prepare_jitted(_run_optax_loop),
        },
    )


def _make_krylov_case(shape, spread):
    return Case(
        f"ConjugateGradient, {format_title(shape, kinds.counts)}"
        + f", scales 1 to {spread}" * (spread > 1),
        "float32",
        functools.partial(make_krylov_data, shape, spread),
        {
            JAXOLS: _prepare_jaxols(jaxols.ConjugateGradient()),
            LSMR: functools.partial(_prepare_lineax, lambda lx, options: lx.LSMR(**options)),
            NORMAL_CG: functools.partial(
                _prepare_lineax, lambda lx, options: lx.Normal(lx.CG(**options))
            ),
        },
    )


CASES = [
    _make_descent_case((200_003, 19)),
    _make_krylov_case((10_007, 1500), 4),
    Case(
        f"SGD, {format_title((300_007, 31), kinds.counts)}",
        "float32",
        functools.partial(make_sgd_data, (300_007, 31)),
        {
            JAXOLS: prepare_jitted(_fit_jaxols_sgd),
            "scikit-learn": prepare_plain(
                lambda X, y, epochs: _build_sklearn_sgd(max_iter=int(epochs)).fit(X, y).coef_
            ),
        },
    ),
]
