import exact
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from programs import assert_no_compilation

import jaxols
from jaxols import SGD, Status
from jaxols._solvers.iterative.shuffle import shuffle_indices

pytestmark = pytest.mark.slow

ADAM = optax.adam(0.01)


@pytest.fixture
def data(rng):
    """Sorted rows in mixed units, some of them masked, that do not fill the last minibatch."""
    X = rng.normal(size=(500, 3))
    X = X[np.argsort(X[:, 0])]
    y = np.float32(X @ [1, 2, 3] + rng.normal(size=500))
    weights = np.float32(rng.integers(0, 3, 500))
    y[weights == 0] = np.nan
    return {
        "X": np.float32(X * [1e-3, 1, 1e3] + [0, 50, 0]),
        "y": y,
        "weights": weights,
        "ridge": 1e-4,
    }


def fit_with_adam(data, seed):
    return jaxols.fit(**data, solver=SGD(ADAM, jax.random.key(seed), 32))


def test_the_error_is_the_distance_from_the_optimum(data):
    fit, expected = fit_with_adam(data, 0), exact.solve(**data)
    distance = np.linalg.norm(np.asarray(fit.coef) - expected.coef) / np.linalg.norm(expected.coef)
    assert fit.status == Status.OK
    assert fit.steps == 2000
    assert distance - 1e-4 <= fit.error <= 1e-2
    np.testing.assert_allclose(fit.rss, expected.rss, rtol=1e-2)


def test_a_key_fixes_the_result_and_a_reused_optimiser_compiles_nothing(data, caplog):
    first = fit_with_adam(data, 0)
    with assert_no_compilation(caplog):
        same_key, other_key = fit_with_adam(data, 0), fit_with_adam(data, 1)
    np.testing.assert_array_equal(same_key.coef, first.coef)
    assert (other_key.coef != first.coef).all()


def test_learning_rates_can_be_mapped_over_and_each_has_its_own_status(data):
    def fit_with_rate(rate):
        return jaxols.fit(**data, solver=SGD(optax.sgd(rate), jax.random.PRNGKey(0), 32))

    fits = jax.vmap(fit_with_rate)(jnp.array([1e-5, 0.03, 10]))
    np.testing.assert_array_equal(fits.status, [1, 0, 1])
    assert 0.5 < fits.error[0] < 1
    with pytest.raises(RuntimeError, match=r"diverged\. Lower the learning rate"):
        fits.check()


def fit_slope(optimizer, y=(1.0, 3, 2, 5, 4)):
    solver = SGD(optimizer, jax.random.key(0), epochs=5, rtol=0.9)
    return jaxols.fit(np.arange(5, dtype=np.float32), jnp.asarray(y), solver=solver).coef[0]


@pytest.mark.parametrize("kind", [float, lambda rate: np.full(3, rate, np.float32)])
def test_a_reused_solver_sees_a_setting_that_has_changed(kind):
    settings = {}
    optimizer = optax.sgd(lambda count: jnp.max(settings["rate"]))
    solver = SGD(optimizer, jax.random.key(0), epochs=1, rtol=0.9)
    for rate in (0.125, 0.25):
        settings["rate"] = kind(rate)
        fit = jaxols.fit([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], solver=solver)
        np.testing.assert_allclose(fit.coef, [0.8 * 2 * rate], rtol=1e-5)


def test_an_optimiser_may_suit_one_shape_or_hold_a_key():
    half_step = optax.stateless(lambda gradient, _: -jnp.eye(2) / 2 @ gradient)
    noisy = optax.chain(optax.add_noise(1e-12, 0.5, jax.random.key(1)), optax.sgd(0.5))
    X = np.float32([[1, 0], [0, 1], [0, 0]])
    for optimizer in (half_step, noisy):
        solver = SGD(optimizer, jax.random.key(0), epochs=2)
        fit = jaxols.fit(X, [2, 3, 1], intercept=False, solver=solver)
        np.testing.assert_allclose(fit.coef, [2, 3], rtol=1e-4)


def test_a_compiled_fit_with_a_traced_learning_rate_has_a_gradient():
    compute_slope = jax.jit(lambda y, rate: fit_slope(optax.sgd(rate), y))
    gradient = jax.grad(compute_slope)(jnp.array([1.0, 3, 2, 5, 4]), 0.5)
    np.testing.assert_allclose(gradient, [-0.2, -0.1, 0, 0.1, 0.2], atol=1e-5)


def test_the_rate_of_an_optimiser_with_a_line_search_can_be_mapped_over():
    def compute_slope(rate):
        return fit_slope(optax.chain(optax.sgd(rate), optax.scale_by_backtracking_linesearch(20)))

    np.testing.assert_allclose(
        jax.vmap(compute_slope)(jnp.array([0.5, 0.25])), [0.8, 0.775], rtol=1e-5
    )


def test_an_optimiser_with_a_line_search_works():
    solver = SGD(optax.lbfgs(), jax.random.key(0), epochs=5, rtol=1e-5)
    fit = jaxols.fit(np.arange(5.0, dtype=np.float32), np.float32([1, 3, 2, 5, 4]), solver=solver)
    np.testing.assert_allclose([fit.coef[0], fit.intercept], [0.8, 1.4], rtol=1e-5)


@pytest.mark.parametrize("n", [1, 11])
def test_an_epoch_visits_each_row_once_and_in_any_position(n):
    keys = jax.random.split(jax.random.key(0), 4000)
    orders = np.asarray(jax.jit(jax.vmap(lambda key: shuffle_indices(key, n)))(keys))
    assert (np.sort(orders) == np.arange(n)).all()
    frequencies = (orders[..., None] == np.arange(n)).mean(0)
    np.testing.assert_allclose(frequencies, 1 / n, rtol=0.25)


@pytest.mark.parametrize(
    "setting", [{"optimizer": optax.adam}, {"key": 0}, {"batch_size": 0}, {"epochs": 1.5}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises((TypeError, ValueError), match=next(iter(setting))):
        SGD(**{"optimizer": optax.sgd(0.1), "key": jax.random.key(0)} | setting)
