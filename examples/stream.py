"""Fit a data set that is never in memory.

`python stream.py 8` streams 8 GB, more than ten times the peak memory of the process.
"""

import resource
import sys

import numpy as np

import jaxols

rng = np.random.default_rng(0)
true_coef = rng.standard_normal(32, np.float32)
pool = rng.standard_normal((200_000, 32), np.float32)


def chunks(gigabytes):
    """Stands in for Parquet batches or a model's activations: uneven chunks, with fresh noise."""
    sent = 0
    while sent < gigabytes * 1e9:
        X = pool[rng.integers(100_000) :][: rng.integers(100_000)]
        yield X, X @ true_coef + 7 + 3 * rng.standard_normal(len(X), np.float32)
        sent += X.nbytes


gigabytes = float(sys.argv[1]) if len(sys.argv) > 1 else 0.2
fit = jaxols.fit_stream(chunks(gigabytes))

peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
    1e9 if sys.platform == "darwin" else 1e6
)
error = np.abs(np.asarray(fit.coef) - true_coef).max()
print(f"Fitted {gigabytes:g} GB in {peak:.2f} GB of memory. Largest error: {error:.4f}")
assert error < 0.02
