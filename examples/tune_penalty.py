"""Tune one ridge penalty for each column by the gradient of a validation error.

Only 3 of the 20 columns matter. The penalties on the others grow until they are all but dropped.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxols

rng = np.random.default_rng(0)
X = rng.standard_normal((2400, 20), np.float32)
y = X[:, :3].sum(1) + rng.standard_normal(2400, np.float32)
train, validation, test = slice(30), slice(30, 400), slice(400, None)


def error(log_ridge, rows):
    solver = jaxols.ConjugateGradient()
    fit = jaxols.fit(X[train], y[train], ridge=jnp.exp(log_ridge), solver=solver)
    return jnp.mean(fit.residuals(X[rows], y[rows]) ** 2)


def step(log_ridge, _):
    gradient = jax.grad(error)(log_ridge, validation)
    return log_ridge - 0.1 * jnp.sign(gradient), error(log_ridge, test)


log_ridge, errors = jax.lax.scan(step, jnp.zeros(20), length=80)
useful, useless = (np.exp(np.median(part)) for part in np.split(log_ridge, [3]))
print(f"Test error: {errors[0]:.2f} at first, {errors[-1]:.2f} once tuned; the noise alone is 1")
print(f"Median penalty: {useful:.2g} on the columns that matter, {useless:.0f} on the others")
assert errors[-1] < 0.7 * errors[0] and useless > 100 * useful
