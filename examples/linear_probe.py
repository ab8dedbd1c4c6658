"""Probe 2,000 features with 300 examples: which properties can be read off them linearly?"""

import numpy as np

import jaxols

rng = np.random.default_rng(0)
causes = rng.normal(size=(800, 10))
features = np.tanh(causes @ rng.normal(size=(10, 2000)) / 3) + rng.normal(size=(800, 2000))
properties = {
    "encoded": causes[:, 0],
    "encoded, noisy": causes[:, 1] + rng.normal(size=800),
    "absent": rng.normal(size=800),
}
targets = np.column_stack(list(properties.values()))
train, test = slice(300), slice(300, None)

# One decomposition scores 25 penalties for each target, by exact leave-one-out.
path = jaxols.ridge_path(features[train], targets[train], np.geomspace(1e1, 1e7, 25))
probe, ridges = path.best(per_target=True), path.best_ridge(per_target=True)

expected = np.asarray(path.cv_error).min(0)
measured = np.square(probe.residuals(features[test], targets[test])).mean(0)
print(f"{'property':<16}{'ridge':>10}{'leave-one-out':>15}{'test error':>12}")
for name, ridge, estimate, error in zip(properties, ridges, expected, measured, strict=True):
    print(f"{name:<16}{ridge:>10.2g}{estimate:>15.3f}{error:>12.3f}")

assert measured[0] < 0.1 and ridges[0] < ridges[1] < ridges[2]
assert np.allclose(expected, measured, rtol=0.4)
