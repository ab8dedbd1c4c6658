import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exact import draw_conditioned_matrix
from jax.test_util import check_grads

import jaxols

pytestmark = pytest.mark.slow

SHAPES = [
    ((1, 1), (1, 1)),
    ((4, 6), (4,)),
    ((6, 6), (6, 1)),
    ((8, 6), (8, 4)),
    ((0, 3), (0,)),
    ((3, 0), (3,)),
    ((3, 1), (3, 0)),
]


def draw(rng, shape, dtype):
    imaginary = 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else 0
    return (rng.normal(size=shape) + imaginary).astype(dtype)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "complex128", "int32"])
def test_shapes_and_dtypes_are_those_of_jnp(x64, shapes, dtype):
    args = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    actual, expected = (jax.eval_shape(f, *args) for f in (jaxols.lstsq, jnp.linalg.lstsq))
    assert actual[:3] == expected[:3]
    assert (actual[3].shape, actual[3].dtype) == (expected[3].shape, expected[1].dtype)


@pytest.mark.parametrize(
    ("shapes", "dtype", "rconds"),
    [
        (SHAPES[1], "float32", [None]),
        (SHAPES[1], "complex64", [-1.0, 0.5, 2.0]),
        (SHAPES[3], "complex64", [None]),
        (SHAPES[3], "float32", [-1.0, 0.5, 2.0]),
        (SHAPES[4], "float32", [None]),
        (SHAPES[6], "float32", [None]),
    ],
    ids=str,
)
def test_results_are_those_of_numpy(rng, shapes, dtype, rconds):
    a, b = (draw(rng, shape, dtype) for shape in shapes)
    for rcond in rconds:
        actual = jaxols.lstsq(a, b, rcond, numpy_resid=True)
        # LAPACK ignores a cut-off above one; JAX and jaxols drop every singular value.
        expected = jnp.linalg.lstsq if rcond == 2 else np.linalg.lstsq
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            expected = expected(a, b, rcond)
        for index in (0, 2, 3) if rcond == 2 else range(4):
            assert actual[index].shape == np.shape(expected[index])
            np.testing.assert_allclose(actual[index], expected[index], rtol=2e-5, atol=2e-6)


def test_residuals_are_full_at_any_rank(rng):
    a, b = draw(rng, (4, 6), "complex64"), draw(rng, 4, "complex64")
    x, residuals, rank, _ = jaxols.lstsq(a, b, 0.5)
    assert rank < 4
    np.testing.assert_allclose(residuals, [np.linalg.norm(b - a @ np.asarray(x)) ** 2], rtol=1e-5)


def test_singular_values_are_right_at_any_condition_and_size(rng, dtype):
    large_scale = np.finfo(dtype).max ** 0.7
    cases = [(1, 1), (30, 1), (1e4, 1), (1e12, 1), (3, large_scale), (3, 1 / large_scale)]
    a = np.stack(
        [draw_conditioned_matrix(rng, 3000, 4, cond) * scale for cond, scale in cases]
    ).astype(dtype)
    actual = jax.jit(jax.vmap(lambda a: jaxols.lstsq(a, a[:, 0])[3]))(a)
    expected = np.linalg.svd(a.astype(float), compute_uv=False)
    assert np.max(np.abs(actual - expected) / expected[:, :1]) < 30 * np.finfo(dtype).eps


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)], ids=str)
def test_derivatives_of_a_truncated_solution_are_right_to_second_order(x64, rng, shape):
    a, b = draw_conditioned_matrix(rng, *shape, 9), rng.normal(size=shape[0])

    @jax.jit
    def compute_outputs(a):
        x, residuals, _, singular_values = jaxols.lstsq(a, b, 0.2)
        return jnp.concatenate([x, residuals, singular_values])

    direction = rng.normal(size=shape)
    gradient = jax.jit(jax.grad(lambda a: jnp.sin(compute_outputs(a)).sum()))
    step = 1e-5 * direction
    difference = (
        np.sin(compute_outputs(a + step)).sum() - np.sin(compute_outputs(a - step)).sum()
    ) / 2e-5
    np.testing.assert_allclose(np.vdot(gradient(a), direction), difference, rtol=1e-6)
    check_grads(gradient, (a,), order=1, modes=["fwd"], eps=1e-5)


def test_gradients_are_finite_at_tied_and_zero_singular_values():
    def sum_outputs(a):
        return sum(part.sum().astype(float) for part in jaxols.lstsq(a, jnp.arange(3.0)))

    a = np.stack([np.eye(3), np.diag([1, 1, 0]), np.zeros((3, 3))]).astype(np.float32)
    gradients = jax.jit(jax.vmap(jax.grad(sum_outputs)))(a)
    assert np.isfinite(gradients).all()
    np.testing.assert_allclose(gradients[0], np.eye(3) - np.arange(3), atol=1e-6)


def test_infinity_raises_eagerly_and_gives_nan_under_jit():
    a, b = np.ones((8, 6), np.float32), np.ones((8, 4), np.float32)
    a[1, 2] = np.inf
    with pytest.raises(ValueError, match=r"a\[1, 2\] is inf"):
        jaxols.lstsq(a, b, 0.5)
    x, _, _, values = jax.jit(jaxols.lstsq)(a, b)
    assert np.isnan(x).all() and np.isnan(values).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (functools.partial(jaxols.lstsq, [1, 2], [1, 2]), TypeError, r"a has shape \(2,\)"),
        (functools.partial(jaxols.lstsq, [[1], [2]], [1]), ValueError, r"b has shape \(1,\)"),
        (functools.partial(jaxols.lstsq, [[1]], [1], [0.1, 0.2]), ValueError, "rcond"),
    ],
)
def test_wrong_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_singular_values_of_float64_columns_that_share_one_scale(x64, rng):
    """The scale is a scalar. A kernel that read past it would differ from call to call."""
    a = draw_conditioned_matrix(rng, 5, 3, 9) * 1000
    singular_values = jax.jit(lambda a: jaxols.lstsq(a, a[:, 0])[3])
    for _ in range(20):
        np.testing.assert_allclose(singular_values(a), np.linalg.svdvals(a), rtol=1e-10)
