"""An optimiser that pickles, unlike optax's closures. Stored `SGD` solvers name these functions."""

LEARNING_RATE = 0.1


def init_state(params):
    return ()


def compute_update(gradient, state, params=None, **extra_args):
    return -LEARNING_RATE * gradient, state
