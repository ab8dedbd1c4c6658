import gc
import os
from pathlib import Path

import jax
import numpy as np
import pytest

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The library must work under the strictest rules that a user can set.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Tracing makes millions of short-lived objects, and each full collection walks all of JAX's caches.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True, scope="session")
def compilation_cache(tmp_path_factory, worker_id):
    """Most of a run is compilation, and the workers need many of the same programs."""
    directory = tmp_path_factory.getbasetemp()
    directory = directory if worker_id == "master" else directory.parent
    jax.config.update("jax_compilation_cache_dir", str(directory / "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    jax.config.update("jax_compilation_cache_max_size", 2**32)  # A limit makes JAX lock its files.


@pytest.fixture(autouse=True)
def memory_map_limit():
    """Each compiled kernel takes memory maps. Linux allows 65,530, and XLA crashes without one."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Each precision, with x64 on only where it is needed."""
    with jax.enable_x64(request.param == np.float64):
        yield request.param
