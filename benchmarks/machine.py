"""What this machine is, and the settings that let every contender run at full speed."""

import os
import platform

import jax


def describe_machine():
    device = jax.devices()[0]
    hardware = f"{os.cpu_count()} CPU cores" if device.platform == "cpu" else device.device_kind
    versions = f"Python {platform.python_version()}, JAX {jax.__version__}"
    return f"{hardware}, {platform.machine()}, {versions}"


def prepare_environment():
    """Call before JAX starts a backend. Child processes inherit it."""
    # They share a GPU, their BLAS picks its own kernels, and a first call really compiles.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "JAX_COMPILATION_CACHE_DIR"):
        os.environ.pop(name, None)
    jax.config.update("jax_enable_compilation_cache", False)
