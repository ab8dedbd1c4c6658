"""Checks of the GPU program that run without a GPU."""

import math
import re

import exact
import jax
import numpy as np
import pytest
from programs import get_max_tensor_size, lower_for_cuda, make_spec

import jaxols
from jaxols._execution import tuning

pytestmark = pytest.mark.slow


def compute_gradient(X, y):
    return jax.grad(lambda *a: jaxols.fit(*a).coef.sum(), (0, 1))(X, y)


def predict(X, y):
    fit = jaxols.fit(X, y, weights=y * y, ridge=0.1)
    return fit.predict(X), fit.orthogonality(X, y)


PROGRAMS = {
    "tall": (jaxols.fit, (100_000, 32)),
    "wide": (jaxols.fit, (100, 4000)),
    "batch": (jax.vmap(jaxols.fit), (1024, 1000, 8)),
    "batch of larger fits": (jax.vmap(jaxols.fit), (256, 500, 48)),
    "gradient": (compute_gradient, (100_000, 32)),
    "wide gradient": (compute_gradient, (100, 4000)),
    "batch of gradients": (jax.vmap(compute_gradient), (1024, 1000, 8)),
    "predict": (predict, (100_000, 32)),
    "lstsq": (jaxols.lstsq, (100_000, 32)),
    "descent": (lambda *a: jaxols.fit(*a, solver=jaxols.GradientDescent()), (100_000, 32)),
    "infer": (lambda *a: jaxols.infer(*a, cov=jaxols.HC(3)).stderr, (100_000, 32)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_product_runs_at_tf32_and_no_tensor_exceeds_twice_the_input(name):
    function, shape = PROGRAMS[name]
    text = lower_for_cuda(function, make_spec(*shape), make_spec(*shape[:-1]))
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products and all("[HIGHEST, HIGHEST]" in product for product in products)
    assert get_max_tensor_size(text) <= 2 * math.prod(shape)


@pytest.mark.parametrize("shape", [(1024, 1000, 8), (256, 500, 48)], ids=str)
def test_float32_batches_use_no_factorisation_that_loops_over_members(shape):
    text = lower_for_cuda(jax.vmap(compute_gradient), make_spec(*shape), make_spec(*shape[:-1]))
    assert "stablehlo.while" in text
    assert not re.findall(r"geqrf|orgqr|ormqr|gesvd|syev|getrf", text)


@pytest.fixture
def gpu_tuning(monkeypatch):
    monkeypatch.setattr(tuning, "CPU", tuning.GPU)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize(
    "shape", [(1, 6001, 12), (24, 50, 12), (24, 50, 4)], ids=["one", "batch", "tiny"]
)
def test_the_gpus_block_sizes_and_kernels_give_the_same_answers(gpu_tuning, rng, shape):
    batch_size, n, p = shape
    for conds in ([1] * batch_size, np.geomspace(3000, 1, batch_size)):
        X = np.stack([exact.draw_conditioned_matrix(rng, n, p, cond) + 2 for cond in conds]).astype(
            "f4"
        )
        y = (X.sum(-1) + 0.01 * rng.normal(size=(batch_size, n))).astype("f4")
        fits = jax.vmap(jaxols.fit)(X, y).check()
        for X_i, y_i, coef in zip(X.astype(float), y, fits.coef, strict=True):
            expected = np.linalg.lstsq(X_i - X_i.mean(0), y_i - y_i.mean(dtype=float))[0]
            assert np.linalg.norm(coef - expected) < 1e-5 * np.linalg.norm(expected)


def test_the_gpu_tuning_handles_a_zero_column_and_a_dependent_column(gpu_tuning, rng):
    fit = jax.jit(lambda X, y: jaxols.fit(X, y, intercept=False))
    X, y = rng.integers(-9, 9, (50, 11)).astype("f4"), rng.normal(size=50).astype("f4")
    for column in 0, X[:, 0] + X[:, 1]:
        X[:, 5] = column
        actual, expected = fit(X, y).check(), exact.solve(X, y, intercept=False)
        assert actual.rank == expected.rank == 10
        np.testing.assert_allclose(actual.coef, expected.coef, atol=1e-7)


def test_the_gpu_fits_all_windows_in_one_batch(gpu_tuning, rng):
    X, y = rng.normal(size=(230, 2)).astype("f4"), rng.normal(size=230).astype("f4")
    fits = jaxols.rolling(X, y, 101)
    for end in 100, 151, 229:
        expected = exact.solve(X[end - 100 : end + 1], y[end - 100 : end + 1])
        np.testing.assert_allclose(fits.coef[end], expected.coef, rtol=1e-6)


@pytest.mark.parametrize(
    ("card", "slow"),
    [
        ("NVIDIA RTX A6000", True),
        ("NVIDIA RTX A1000", True),
        ("NVIDIA A100-SXM4-40GB", False),
        ("NVIDIA H100 80GB HBM3", False),
    ],
)
def test_many_columns_are_multiplied_in_float32_where_float64_is_slow(card, slow):
    device = jax.sharding.AbstractDevice(card, num_cores=None, platform="gpu")
    mesh = jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    program = lower_for_cuda(
        jaxols.fit, *(a.update(sharding=sharding) for a in (make_spec(5000, 200), make_spec(5000)))
    )
    assert bool(re.search(r"dot_general.* -> tensor<(\d+x)?201x201xf32>", program)) == slow


@pytest.mark.parametrize(
    ("cond", "unit", "corrected"),
    [(1, 1, True), (50, 1, True), (3e4, 1, None), (50, 1e-30, False), (50, 1e30, False)],
    ids=["plain", "correlated", "ill-conditioned", "underflow", "overflow"],
)
def test_the_float32_factor_is_used_only_where_it_is_accurate(monkeypatch, cond, unit, corrected):
    for platform in "CPU", "GPU":
        parameters = getattr(tuning, platform)._replace(min_float32_columns=20, uses_kernels=False)
        monkeypatch.setattr(tuning, platform, parameters)
    rng = np.random.default_rng(0)
    X = ((exact.draw_conditioned_matrix(rng, 307, 20, cond) + 0.2) * unit).astype("f4")
    y = (X.sum(1) / unit + 0.01 * rng.normal(size=307)).astype("f4")
    actual = jaxols.fit(X, y)
    expected = np.linalg.lstsq((X - X.mean(0, float)) / unit, y - y.mean(dtype=float))[0]
    assert np.linalg.norm(np.float64(actual.coef) * unit - expected) < 1e-5 * np.linalg.norm(
        expected
    )
    rss = np.var(y - X.astype(float) / unit @ expected) * len(y)
    np.testing.assert_allclose(actual.rss, rss, rtol=1e-5)
    assert corrected is None or (actual.steps > 0) == corrected
