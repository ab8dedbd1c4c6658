"""Pupils in one school share its luck, so classical standard errors overstate the evidence."""

import jax
import numpy as np

import jaxols

rng = np.random.default_rng(0)
school = np.repeat(np.arange(50), 20)
# The programme is given to whole schools, and does nothing.
X = np.column_stack([school % 2, rng.normal(size=len(school))])
luck = rng.normal(size=(500, 50))[:, school] + rng.normal(size=(500, len(school)))
scores = 50 + 2 * X[:, 1] + luck

by_school = jaxols.Cluster(school)
print(jaxols.infer(X, scores[0], cov=by_school).summary(["programme", "prior score"]))


def false_alarms(cov):
    """The share of 500 studies that find an effect at the 5% level."""
    pvalues = jax.vmap(lambda y: jaxols.infer(X, y, cov=cov).pvalues[1])(scores)
    return float((pvalues < 0.05).mean())


classical, clustered = false_alarms(jaxols.Classical()), false_alarms(by_school)
print(f"\nFalse alarms: {classical:.0%} with classical errors, {clustered:.0%} with clustered ones")
assert classical > 0.4 and 0.02 < clustered < 0.1
