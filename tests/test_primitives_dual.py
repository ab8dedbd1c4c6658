"""The fused kernel for wide problems, against its reference and against exact arithmetic."""

import data_generators
import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from primitive_inputs import Case, assert_within, make_rows, run_kernel
from test_primitives_reference import run_reference

import jaxols
from jaxols._solvers.direct.attempt import get_tolerances
from jaxols._solvers.direct.fused_wide import solve_dual

pytestmark = pytest.mark.slow


def solve_wide_rows(rows, ridge, intercept):
    tolerances = get_tolerances(np.float32, rows.X.shape[1])
    return solve_dual(rows, ridge, intercept=intercept, tolerances=tolerances, invert=True)


@pytest.mark.parametrize(
    ("case", "ridge"),
    [
        (Case(13, 301, 3, np.float32, "weights"), 0.3),
        (Case(25, 129, 1, jnp.bfloat16, "mask", intercept=False), None),
        (Case(70, 4001, 2, np.float16), None),
    ],
    ids=str,
)
def test_dual_matches_its_reference(x64, rng, case, ridge):
    operands = make_rows(rng, case), None if ridge is None else np.float64(ridge)
    actual, reference = (
        run(solve_wide_rows, *operands, intercept=case.intercept)
        for run in (run_kernel, run_reference)
    )
    contraction = (actual.rounding + reference.rounding) * reference.norms.growth**2
    assert contraction < 1e-6
    for name, a, b in zip(actual.norms._fields, actual.norms, reference.norms, strict=True):
        assert_within(a, b, contraction * b, name)
    assert_within(actual.whitener, reference.whitener, contraction * abs(reference.whitener).max())
    error = contraction * reference.step.terms
    assert_within(actual.coef, reference.coef, error, "coef")
    for name, a, b in zip(actual.step._fields, actual.step, reference.step, strict=True):
        offset = error * reference.norms.offset_norm if name == "intercept" else 0
        scale = reference.step.solution_norm if name == "correction" else abs(b)
        assert_within(a, b, contraction * scale + offset, name)


@pytest.mark.parametrize("ridge", [0.0, 0.5])
def test_batch_with_regular_dependent_and_badly_scaled_members(rng, ridge):
    """The kernel confirms the first member, and must leave the others to the refinement."""
    X = np.stack([data_generators.relu(rng, 6, 17) + 1 for _ in range(3)]).astype(np.float32)
    X[1, 4] = X[1, 0]
    X[2, :, :3] *= 1e7
    y = rng.normal(size=(3, 6)).astype(np.float32)
    fits = jax.vmap(lambda X, y: jaxols.fit(X, y, ridge=np.float32(ridge)))(X, y).check()
    for i in range(3):
        expected = exact.solve(X[i], y[i], ridge=ridge)
        assert exact.compute_scaled_error(fits.coef[i], fits.intercept[i], expected, X[i]) < 1e-5
        np.testing.assert_allclose(fits.rss[i], expected.rss, rtol=1e-5, atol=1e-9)
    assert fits.rank.tolist() == ([17] * 3 if ridge else [5, 4, 5])
