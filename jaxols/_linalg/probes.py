"""A bound on the norm of an operator, from its action on a few random vectors.

See Halko, Martinsson and Tropp (2011), "Finding structure with randomness", lemma 4.1.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import norm

_PROBE_COUNT = 8
_SAFETY_FACTOR = 6.4  # With `_PROBE_COUNT` probes, the bound fails with probability 8**-8.


def estimate_norm_bound(operator: Callable[[Array], Array], like: Array) -> Array:
    """Bound the norm of `operator`, which takes columns of length `len(like)` and `like.dtype`."""
    probes = np.random.default_rng(0).standard_normal((len(like), _PROBE_COUNT))
    return _SAFETY_FACTOR * norm(operator(jnp.asarray(probes, like.dtype))).max()
