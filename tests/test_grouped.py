import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxols
from jaxols import Status

pytestmark = pytest.mark.slow

GROUP_SIZES = [700, 0, 1, 2, 3, 40, 9, 0]
traced = jax.jit(jaxols.grouped, static_argnums=3)


def generate_panel(rng, dtype):
    groups = rng.permutation(np.repeat(np.arange(len(GROUP_SIZES)), GROUP_SIZES))
    X = rng.normal(size=(len(groups), 2)) + 1000 * groups[:, None]
    y = X @ [1, -2] * (1 + groups) + rng.normal(size=len(X))
    return X.astype(dtype), y.astype(dtype), groups, rng.uniform(0.1, 2, len(X)).astype(dtype)


def test_groups_of_any_size_and_rank_get_the_exact_least_norm_fit(rng, dtype):
    X, y, groups, weights = generate_panel(rng, dtype)
    X[groups == 6, 1] = 4 * X[groups == 6, 0]
    X[groups == 0, 1] = X[groups == 0, 0] + np.finfo(dtype).eps ** 0.6 * X[groups == 0, 1]
    X[5], weights[5], groups[5] = np.nan, 0, -1
    fits = jax.device_get(traced(X, y, groups, len(GROUP_SIZES), weights=weights).check())
    rtol = 1e-5 if dtype == np.float32 else 1e-12
    for label, size in enumerate(GROUP_SIZES):
        rows = groups == label
        actual = np.append(fits.coef[label], fits.intercept[label])
        if size == 0:
            assert not actual.any() and fits.rank[label] == fits.rss[label] == 0
            continue
        expected = exact.solve(X[rows], y[rows], weights=weights[rows])
        assert fits.rank[label] == expected.rank
        assert_allclose(actual, np.append(*expected[:2]), rtol=rtol)
        assert_allclose(fits.rss[label], expected.rss, rtol=1e-5, atol=1e-12 * expected.tss)


def test_under_jit_a_bad_row_invalidates_its_group_and_a_bad_label_invalidates_all(rng):
    X, y, groups, weights = generate_panel(rng, np.float32)
    y[np.argmax(groups == 5)] = np.inf
    fits = traced(X, y, groups, len(GROUP_SIZES), weights=weights)
    assert_array_equal(np.flatnonzero(fits.status), [5])
    assert_array_equal(np.isnan(fits.intercept), np.arange(len(GROUP_SIZES)) == 5)
    groups[0] = len(GROUP_SIZES)
    fits = traced(X, y, groups, len(GROUP_SIZES), weights=weights)
    assert (np.asarray(fits.status) == Status.INVALID_INPUT).all()


@pytest.mark.parametrize("bounds", [None, (-1e9, 1e9)], ids=["kernel", "summaries"])
def test_a_group_that_spans_many_tiles_is_merged_whole(rng, bounds):
    groups = np.where(rng.random(60_000) < 0.9, 1, rng.integers(300, size=60_000))
    X, y = rng.normal(size=(2, len(groups), 2)).astype(np.float32)
    fits = jaxols.grouped(X, y, groups, ridge=5.0, bounds=bounds, intercept=False)
    assert fits.coef.shape == (300, 2, 2)
    for label in (0, 1, 2, 299):
        A, b = (a[groups == label].astype(float) for a in (X, y))
        assert_allclose(fits.coef[label], np.linalg.solve(A.T @ A + 5 * np.eye(2), A.T @ b), 1e-5)


def test_the_gradient_is_that_of_each_groups_slope(rng):
    x, y = rng.normal(size=(2, 20)).astype(np.float32)
    weights, groups = rng.uniform(0.5, 2, 20).astype(np.float32), np.arange(20) % 2 * 2

    def compute_slopes(x, y, weights):
        x, y, weights = (a.reshape(-1, 2).T for a in (x, y, weights))
        x -= jnp.average(x, 1, weights, keepdims=True)
        return (weights * x * y).sum(1) / (weights * x * x).sum(1)

    def compute_gradient(compute_slopes):
        return jax.jit(jax.grad(lambda *a: (compute_slopes(*a) ** 2).sum(), (0, 1, 2)))(
            x, y, weights
        )

    actual = compute_gradient(
        lambda x, y, weights: jaxols.grouped(x, y, groups, weights=weights).coef
    )
    assert_allclose(actual, compute_gradient(compute_slopes), rtol=1e-4, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize(
    ("groups", "num_groups", "error", "message"),
    [
        ([0, 1, 2], 2, ValueError, r"groups\[2\] is 2.*num_groups, which is 2"),
        ([0, -1, 1], None, ValueError, r"groups\[1\] is -1"),
        ([0, 2**32, 1], 2, ValueError, r"groups\[1\] is 4294967296"),
        ([0, 10**9, 1], None, ValueError, "np.unique"),
        ([0, 1], None, ValueError, r"groups must have shape \(3,\)"),
        (["a", "b", "c"], 2, ValueError, r"groups\[2\] is c.*num_groups, which is 2"),
        (["a", None, "a"], None, ValueError, r"groups\[1\] is missing"),
        ([0, 1, np.nan], None, ValueError, r"groups\[2\] is missing"),
    ],
)
def test_a_bad_label_is_an_error_and_never_a_dropped_row(groups, num_groups, error, message):
    with pytest.raises(error, match=message):
        jaxols.grouped([1.0, 2.0, 3.0], [1.0, 2.0, 3.0], groups, num_groups)


def test_traced_labels_need_num_groups():
    with pytest.raises(TypeError, match="num_groups is needed"):
        traced(np.ones(3), np.ones(3), np.zeros(3, int), None)
