"""Learn the sizes of 10 descent steps by differentiating through `descent_path`.

The schedule is trained on one set of problems and scored on another. It ends up mixing short steps
with steps that would diverge if they were repeated, and beats the best constant step.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxols

STEPS = 10
rng = np.random.default_rng(0)


def problems(count):
    X = rng.standard_normal((count, 200, 5)) * np.geomspace(1, 0.2, 5) / np.sqrt(200)
    return jnp.asarray(X), jnp.asarray(X @ rng.standard_normal((count, 5, 1)))


def final_loss(log_steps, X, y):
    def descend(X, y):
        path = jaxols.descent_path(X, y, STEPS, step_size=jnp.exp(log_steps), intercept=False)
        return path.loss[-1]

    return jax.vmap(descend)(X, y).mean()


def learn(log_steps, training):
    optimizer = optax.adam(optax.linear_schedule(0.05, 0, 300))

    def step(carry, _):
        gradient = jax.grad(lambda s: jnp.log(final_loss(s, *training)))(carry[0])
        updates, state = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (log_steps, optimizer.init(log_steps)), length=300)[0][0]


training, unseen = problems(32), problems(32)
constant = learn(jnp.log(0.1), training)
schedule = learn(constant + jnp.linspace(-0.5, 0.5, STEPS), training)
losses = [final_loss(log_steps, *unseen) for log_steps in (jnp.log(0.1), constant, schedule)]
print(f"Step 0.1: loss {losses[0]:.4f}")
print(f"Learned step {jnp.exp(constant):.2f}: loss {losses[1]:.4f}")
print(f"Learned schedule {np.exp(schedule).round(1)}: loss {losses[2]:.4f}")
assert losses[2] < losses[1] / 2 < losses[0] / 10
