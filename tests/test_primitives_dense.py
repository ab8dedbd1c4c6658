"""The Cholesky solve and the eigendecomposition, against constructed answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from primitive_inputs import run_kernel

from jaxols._ops.dense import decompose_symmetric, is_positive_definite, solve_positive_definite

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]


def make_symmetric(rng, values):
    vectors = np.linalg.qr(rng.normal(size=(len(values), len(values))))[0]
    matrix = vectors * values @ vectors.T
    return (matrix + matrix.T) / 2


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 0)], ids=str)
def test_solves_a_batch_that_shares_either_operand(rng, precision, in_axes):
    matrices = np.stack([make_symmetric(rng, rng.uniform(1, 4, 37)) for _ in range(3)])
    operands = matrices.astype(precision), rng.normal(size=(3, 37, 2)).astype(precision)
    matrix, y = (a[0] if axis is None else a for a, axis in zip(operands, in_axes, strict=True))
    z = run_kernel(jax.vmap(solve_positive_definite, in_axes), matrix, y)["z"]
    assert z.dtype == precision
    tolerance = 100 * np.finfo(precision).eps
    assert_allclose(np.float64(matrix) @ z, np.broadcast_to(y, z.shape), atol=tolerance)


def test_only_a_positive_definite_matrix_has_a_solution(rng):
    matrices = np.stack([make_symmetric(rng, [1, 2, 3, least]) for least in (-1e-9, 1e-9, 1, 1)])
    matrices[2, 1, 1] = np.nan
    actual = run_kernel(jax.vmap(is_positive_definite), matrices)
    assert_array_equal(actual, [False, True, False, True])


def test_eigenpairs_ascend_and_leave_the_operand_unchanged(rng):
    expected = np.sort(rng.normal(size=(2, 67)))
    matrices = np.stack([make_symmetric(rng, values) for values in expected])
    operand = jnp.array(matrices)
    values, rows = run_kernel(jax.vmap(decompose_symmetric), operand)
    assert_array_equal(operand, matrices)
    assert_allclose(values, expected, atol=1e-13)
    assert_allclose(rows.mT * values[:, None] @ rows, matrices, atol=1e-13)
