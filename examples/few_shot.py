"""Few-shot regression: a network learns features on which a ridge head needs only 10 points.

Each task is a sine wave of unknown amplitude and phase. The head is solved by `jaxols.fit` inside
the loss, so the gradient reaches the network, and the penalty, through the optimum.
"""

import jax
import jax.numpy as jnp
import optax

import jaxols

SHOTS, FEATURES = 10, 8


def features(params, x):
    return jnp.tanh(x[:, None] * params["slope"][None] + params["bias"][None]) @ params["mix"]


def task_error(params, key):
    """The head is fitted to a few points of one task, and scored on others."""
    inputs, shape = jax.random.split(key)
    x = jax.random.uniform(inputs, (4 * SHOTS,), minval=-5, maxval=5)
    amplitude, phase = jax.random.uniform(shape, (2,))
    X, y = features(params, x), (1 + amplitude) * jnp.sin(x + 2 * jnp.pi * phase)
    head = jaxols.fit(X[:SHOTS], y[:SHOTS], ridge=jnp.exp(params["log_ridge"]))
    return jnp.mean(head.residuals(X[SHOTS:], y[SHOTS:]) ** 2)


def error(params, key):
    return jax.vmap(task_error, (None, 0))(params, jax.random.split(key, 32)).mean()


optimizer = optax.adam(0.01)


def train(carry, key):
    params, state = carry
    value, gradient = jax.value_and_grad(error)(params, key)
    updates, state = optimizer.update(gradient, state)
    return (optax.apply_updates(params, updates), state), value


keys = jax.random.split(jax.random.key(0), 4)
params = {
    "slope": jax.random.normal(keys[0], (32,)),
    "bias": 2 * jax.random.normal(keys[1], (32,)),
    "mix": jax.random.normal(keys[2], (32, FEATURES)) / 6,
    "log_ridge": jnp.array(-2.0),
}
# Every step draws new tasks, so each of these errors is on tasks that the network has not seen.
_, errors = jax.lax.scan(train, (params, optimizer.init(params)), jax.random.split(keys[3], 400))
before, after = errors[0], errors[-20:].mean()
print(f"Squared error on new tasks: {before:.3f} with random features, {after:.4f} once trained")
assert after < before / 10
