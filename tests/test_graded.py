import jax
import mpmath
import numpy as np
import pytest

from jaxols._arrays import standard_promotion
from jaxols._linalg.graded import compute_graded_svd

pytestmark = pytest.mark.slow

decompose = jax.jit(
    standard_promotion()(lambda matrix, rank: compute_graded_svd(matrix, rank, np.float64))
)


@pytest.mark.parametrize("decades", [7, 12, 30, 120])
@pytest.mark.parametrize("kind", ["dense", "nearly diagonal", "dependent", "tied"])
def test_every_value_keeps_its_digits_whatever_the_sizes_of_the_rows(x64, rng, kind, decades):
    # Up to 25 columns, LAPACK would use another algorithm, which loses no accuracy.
    matrix, rank = rng.normal(size=(33, 30)), 27 if kind == "dependent" else 30
    row_scales = np.logspace(0, -decades, 33)
    if kind == "nearly diagonal":
        matrix = np.eye(33, 30)[:, rng.permutation(30)] + 1e-9 * matrix * (matrix > 1)
    if kind == "tied":
        matrix, row_scales = np.linalg.qr(matrix)[0], row_scales[np.arange(33) // 11 * 16]
    matrix = rng.permutation(matrix * row_scales[:, None] * (np.arange(30) < rank))
    left, values, right = jax.device_get(decompose(matrix, rank))
    with mpmath.workdps(decades + 25):
        expected = mpmath.svd_r(mpmath.matrix(matrix), compute_uv=False)
    np.testing.assert_allclose(values[:rank], [*map(float, expected)][:rank], rtol=1e-11)
    for vectors in left, right:
        np.testing.assert_allclose(vectors.T @ vectors, np.eye(30), atol=1e-13)
    errors = (left * values)[:, :rank] @ right[:, :rank].T - matrix
    assert np.all(np.abs(errors).max(1) <= 1e-10 * np.abs(matrix).max(1) + 1e-10 * values[rank - 1])
