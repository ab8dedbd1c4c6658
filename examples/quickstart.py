"""Fit with both solvers, check the fit, and then fit 100,000 models at once."""

import time

import jax
import numpy as np

import jaxols

print("Device:", jax.devices()[0].device_kind)
rng = np.random.default_rng(0)
X = rng.normal(size=(1000, 4))
y = X @ [0.1, 0.2, 0.3, 0.4] + 2 + 0.1 * rng.normal(size=1000)

closed = jaxols.fit(X, y)
descended = jaxols.fit(X, y, solver=jaxols.GradientDescent())
gap = np.abs(closed.coef - descended.coef).max()
cosine = np.abs(closed.orthogonality(X, y)).max()
print("Normal equations:", closed.coef, closed.intercept)
print("Gradient descent:", descended.coef, descended.intercept, f"in {descended.steps} steps")
print(f"They agree to {gap:.1e}. The residual is orthogonal to the columns to {cosine:.1e}.")

Xs = jax.device_put(rng.standard_normal((100_000, 32, 4), np.float32))
ys = jax.device_put(rng.standard_normal((100_000, 32), np.float32))
fit_all = jax.jit(jax.vmap(jaxols.fit))
fit_all(Xs, ys).check()  # The first call compiles.
start = time.perf_counter()
jax.block_until_ready(fit_all(Xs, ys))
print(f"100,000 fits of 32 x 4 took {1000 * (time.perf_counter() - start):.0f} ms.")

assert gap < 1e-4 and cosine < 1e-5
