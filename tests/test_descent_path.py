import jax
import numpy as np
import pytest

import jaxols

STEPS = 12


@pytest.fixture
def data(rng, x64):
    X, y = rng.normal(size=(20, 3)) + 1, rng.normal(size=20)
    return {"X": X, "y": y, "weights": rng.uniform(0, 2, 20), "ridge": rng.uniform(0, 2, 3)}


def compute_hessian_and_optimum(X, y, weights, ridge):
    """Return the Hessian and the optimum, with the intercept last."""
    design = np.column_stack([X, np.ones(len(X))])
    gram = design.T * weights @ design + np.diag([*ridge, 0])
    return 2 * gram, np.linalg.solve(gram, design.T * weights @ y)


def compute_iterate(data, step_size, start, k):
    hessian, optimum = compute_hessian_and_optimum(**data)
    return optimum + np.linalg.matrix_power(np.eye(4) - step_size * hessian, k) @ (start - optimum)


def test_each_iterate_and_loss_is_the_closed_form_one(data, rng):
    start = rng.normal(size=4)
    path = jaxols.descent_path(**data, steps=STEPS, step_size=0.004, init=(start[:3], start[3]))
    thetas = np.array([compute_iterate(data, 0.004, start, k) for k in range(STEPS + 1)])
    np.testing.assert_allclose(np.column_stack([path.coef, path.intercept]), thetas, rtol=1e-10)
    residuals = data["y"] - thetas[:, :3] @ data["X"].T - thetas[:, 3:]
    losses = residuals**2 @ data["weights"] + thetas[:, :3] ** 2 @ data["ridge"]
    np.testing.assert_allclose(path.loss, losses, rtol=1e-10)


def test_derivatives_go_through_the_steps(data):
    def compute_final_coef(step_size, init):
        return jaxols.descent_path(**data, steps=STEPS, step_size=step_size, init=init).coef[-1]

    step_jacobian, init_jacobian = jax.jit(jax.jacrev(compute_final_coef, (0, 1)))(
        0.004, np.zeros(3)
    )
    hessian, optimum = compute_hessian_and_optimum(**data)
    iteration_matrix = np.eye(4) - 0.004 * hessian
    power = np.linalg.matrix_power(iteration_matrix, STEPS - 1)
    np.testing.assert_allclose(step_jacobian, (STEPS * hessian @ power @ optimum)[:3], rtol=1e-9)
    np.testing.assert_allclose(init_jacobian, (iteration_matrix @ power)[:3, :3], rtol=1e-9)


def test_the_default_step_is_half_the_stability_limit_and_momentum_converges_faster(data):
    hessian, optimum = compute_hessian_and_optimum(**data)
    plain, accelerated = (jaxols.descent_path(**data, steps=60, momentum=m) for m in (False, True))
    np.testing.assert_allclose(plain.step_size, 1 / np.linalg.eigvalsh(hessian).max())
    assert (np.diff(plain.loss) < 0).all()
    errors = [
        np.linalg.norm(np.asarray(path.coef[-1]) - optimum[:3]) for path in (plain, accelerated)
    ]
    assert errors[1] < errors[0] / 2


def test_a_schedule_descends_complex_targets_with_no_intercept():
    X = np.complex64([1, 1j])
    path = jaxols.descent_path(
        X, np.outer(X, np.complex64([2 - 1j, 4])), 2, step_size=[0.125, 0.25], intercept=False
    )
    np.testing.assert_allclose(path.coef[:, 0], [[0, 0], [1 - 0.5j, 2], [2 - 1j, 4]])
    np.testing.assert_array_equal(path.intercept, np.zeros((3, 2)))


def test_divergence_and_invalid_input_are_reported(data):
    settings = {"steps": STEPS, "step_size": 0.1, "init": (np.zeros(3), np.float64(0))}
    max_stable_step = 2 / np.linalg.eigvalsh(compute_hessian_and_optimum(**data)[0]).max()
    with pytest.warns(jaxols.FitWarning, match=f"largest stable step is {max_stable_step:.4g}"):
        jaxols.descent_path(**data, **settings)
    data["weights"][2] = -1
    with pytest.raises(ValueError, match=r"weights\[2\] is -1"):
        jaxols.descent_path(**data, **settings)


@pytest.mark.parametrize(
    "setting", [{"steps": -1}, {"step_size": [0.1, 0.2]}, {"step_size": -1}, {"init": [1.0, 2.0]}]
)
def test_a_bad_argument_is_named(data, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        jaxols.descent_path(**data, **{"steps": STEPS} | setting)
