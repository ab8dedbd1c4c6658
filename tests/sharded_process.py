"""One of several processes that fit their rows together. It fails if the fit is wrong."""

import sys

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxols

if __name__ == "__main__":
    address, process_count, index = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    jax.distributed.initialize(
        address,
        process_count,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=60,
    )
    # The second column is constant within each process, so none could fit it alone.
    X, y = np.random.default_rng(0).normal(size=(2, process_count * 100, 2)).astype(np.float32)
    X[:, 1], y = 1000 + np.arange(len(X)) // 100, y[:, 0]
    row_sharding = NamedSharding(jax.make_mesh((process_count,), ("rows",)), PartitionSpec("rows"))

    def spread(a):
        return jax.make_array_from_process_local_data(
            row_sharding, np.split(a, process_count)[index]
        )

    expected = np.linalg.lstsq(X - X.mean(0, float), y - y.mean(dtype=float))[0]
    np.testing.assert_allclose(jaxols.fit(spread(X), spread(y)).coef, expected, rtol=1e-5)
    y[0] = np.nan
    with pytest.raises(ValueError, match="INVALID_INPUT"):
        jaxols.fit(spread(X), spread(y))
