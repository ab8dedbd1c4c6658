"""Recover the Lorenz equations from a trajectory, by fits that drop their small terms in turn."""

import itertools

import numpy as np

import jaxols


def velocity(state):
    x, y, z = state
    return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


step, states = 0.002, [np.array([-8.0, 7.0, 27.0])]
for _ in range(10_000):
    states.append(states[-1] + step * velocity(states[-1] + step / 2 * velocity(states[-1])))
states = np.array(states)
noise = np.random.default_rng(0).normal(size=(len(states) - 2, 3))
measured, states = (states[2:] - states[:-2]) / (2 * step) + 0.3 * noise, states[1:-1]

terms = [
    t for degree in range(4) for t in itertools.combinations_with_replacement(range(3), degree)
]
library = np.column_stack([states[:, list(term)].prod(1) for term in terms])

# Equal bounds pin a coefficient, so each equation has its own mask and the shapes never change.
kept = np.ones((len(terms), 3), bool)
for _ in range(10):
    reach = np.where(kept, np.inf, 0)
    coef = np.asarray(jaxols.fit(library, measured, intercept=False, bounds=(-reach, reach)).coef)
    kept = np.abs(coef) > 0.3

for variable, equation in zip("xyz", coef.T, strict=True):
    names = ("".join("xyz"[i] for i in term) for term in terms)
    print(
        f"d{variable}/dt =", *(f"{c:+.2f} {n}" for c, n in zip(equation, names, strict=True) if c)
    )

assert np.allclose(coef[coef != 0], [-10, 28, 10, -1, -8 / 3, 1, -1], atol=0.03)
