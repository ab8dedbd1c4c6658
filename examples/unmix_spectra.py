"""Unmix the spectra of an image: each pixel is a non-negative mix of a few known materials."""

import numpy as np

import jaxols

rng = np.random.default_rng(0)
wavelengths, peaks = np.linspace(0, 1, 150)[:, None], np.linspace(0.2, 0.8, 8)
materials = np.exp(-(((wavelengths - peaks) / 0.15) ** 2))  # Their peaks overlap.
amounts = rng.exponential(size=(8, 5000)) * (rng.random((8, 5000)) < 0.25)
pixels = materials @ amounts + 0.05 * rng.normal(size=(150, 5000))

errors = []
for name, bounds in ("unconstrained", None), ("non-negative", (0, None)):
    # Each pixel is a target. They share one Gram matrix, and each gets its own zeros.
    estimates = np.asarray(jaxols.fit(materials, pixels, intercept=False, bounds=bounds).coef)
    errors.append(np.sqrt(np.mean((estimates - amounts) ** 2)))
    fractions = f"{np.mean(estimates < 0):.0%} negative, {np.mean(estimates == 0):.0%} exactly zero"
    print(f"{name:<14} error {errors[-1]:.3f}, {fractions}")

assert errors[1] < errors[0] / 2
