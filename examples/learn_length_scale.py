"""Learn a kernel's length scale and its ridge, by descending the leave-one-out error."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxols

rng = np.random.default_rng(0)
x, new = np.float32(rng.uniform(-3, 3, (2, 120)))
y = np.sin(4 * x) + np.float32(0.2 * rng.normal(size=120))


def kernel(a, b, length):
    return jnp.exp(-(((a[:, None] - b) / length) ** 2) / 2)


@jax.jit
@jax.value_and_grad
def log_error(logs):
    length, ridge = jnp.exp(logs)
    return jnp.log(jaxols.kernel_path(kernel(x, x, length), y, ridge[None]).cv_error[0])


logs = jnp.log(jnp.array([0.03, 1.0]))
for step in range(61):
    value, gradient = log_error(logs)
    length, ridge = jnp.exp(logs)
    if step % 15 == 0:
        print(f"step {step:2}: length {length:.3f}, ridge {ridge:.3f}, error {jnp.exp(value):.4f}")
    logs -= 0.3 * gradient

fit = jaxols.fit_kernel(kernel(x, x, length), y, ridge=ridge)
score = fit.score(kernel(new, x, length), np.sin(4 * new))
print(f"R² against the true curve, at new points: {score:.3f}")
assert score > 0.97
