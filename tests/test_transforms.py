"""`jit` and `vmap`: the same answers, one compilation, shared work and a short program."""

import itertools

import chex
import jax
import numpy as np
import pytest
from programs import get_max_tensor_size, lower_for_cuda, make_spec

import jaxols

cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU has other kernels")


def fit_coef(X, y, weights, ridge):
    return jaxols.fit(X, y, weights=weights, ridge=ridge).coef


def reference(X, y, weights, ridge):
    X = X - np.average(X.astype(float), 0, weights)
    return np.linalg.solve(X.T * weights @ X + ridge * np.eye(X.shape[1]), X.T * weights @ y)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ((0, None, None, None), (None, 0, None, None)),
        ((None, None, None, 0), (None, None, 0, None)),
    ],
    ids=["X then y", "ridge then weights"],
)
def test_nested_vmap_over_any_argument(rng, outer, inner):
    X = rng.normal(size=(3, 20, 3))
    X[0, :, 1] = X[0, :, 0] + 1e-3 * X[0, :, 1]
    arrays = X, rng.normal(size=(3, 20)), rng.integers(0, 3, (3, 20)), np.array([0, 1e-4, 2])
    arrays = [a.astype("f4") for a in arrays]
    is_mapped = [(a, b) != (None, None) for a, b in zip(outer, inner, strict=True)]
    args = [a if flag else a[0] for a, flag in zip(arrays, is_mapped, strict=True)]
    actual = jax.vmap(jax.vmap(fit_coef, inner), outer)(*args)
    for i, j in np.ndindex(3, 3):
        indices = [i if a == 0 else j if b == 0 else 0 for a, b in zip(outer, inner, strict=True)]
        expected = reference(*(a[index] for a, index in zip(arrays, indices, strict=True)))
        assert np.linalg.norm(actual[i, j] - expected) < 1e-5 * np.linalg.norm(expected)


def test_new_values_of_the_same_shape_never_recompile(rng, caplog):
    def fit_random_data():
        fit_coef(rng.normal(size=(20, 3)), rng.normal(size=20), rng.random(20), rng.random())

    fit_random_data()
    with jax.log_compiles():
        fit_random_data()
    assert not caplog.records
    jitted = jax.jit(chex.assert_max_traces(fit_coef, 1))
    for ridge in (0.0, 1.0):
        jitted(rng.normal(size=(20, 3)), rng.normal(size=20), rng.random(20), ridge)


def test_jit_cannot_mistake_one_solver_or_covariance_for_another():
    solvers = [jaxols.NormalEquations(), jaxols.QR(), jaxols.SVD()]
    solvers += [jaxols.GradientDescent(), jaxols.ConjugateGradient()]
    covariances = [jaxols.Classical(), jaxols.HC(1), jaxols.NeweyWest(1), jaxols.Cluster([0, 1])]
    for options in (solvers, covariances):
        for a, b in itertools.combinations(options, 2):
            assert jax.tree.structure(a) != jax.tree.structure(b), (a, b)


def test_many_batches_and_gradients_in_one_program_finish(rng):
    X, y = rng.normal(size=(256, 64, 32)).astype("f4"), rng.normal(size=(256, 64)).astype("f4")
    X[::16, :, 1] = X[::16, :, 0]

    def compute_loss(X, y):
        return jax.vmap(jaxols.fit)(X, y).rss.sum()

    @jax.jit
    def compute_both(X, y):
        return jax.value_and_grad(compute_loss, 1)(X, y), jax.value_and_grad(compute_loss, 1)(
            -X, 2 * y
        )

    (rss, gradient), (scaled_rss, _) = compute_both(X, y)
    np.testing.assert_allclose([scaled_rss / 4, np.vdot(gradient, y) / 2], rss, rtol=1e-4)


@pytest.mark.parametrize("axes", [(None, 0, None, None), (None, None, None, 0)], ids=["y", "ridge"])
def test_a_shared_design_is_never_copied_for_each_member(dtype, axes):
    batch_size, n, p = 37, 2000, 43
    shapes = [(n, p), (n,), (n,), ()]
    args = [
        make_spec(*(batch_size,) * (a == 0), *shape, dtype=dtype)
        for a, shape in zip(axes, shapes, strict=True)
    ]
    gradient = jax.grad(lambda *args: fit_coef(*args).sum(), axes.index(0))
    assert (
        get_max_tensor_size(lower_for_cuda(jax.vmap(gradient, axes), *args))
        < batch_size * n * p / 2
    )


@cpu_only
def test_the_first_call_of_a_new_shape_compiles_few_kernels():
    """XLA takes about 10 ms for each, so this keeps a first call under about half a second."""
    program = jax.jit(jaxols.fit).lower(make_spec(1000, 10), make_spec(1000)).compile().as_text()
    assert 0 < program.count(" fusion(") * 0.01 <= 0.5
