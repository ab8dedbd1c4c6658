"""What the kernel tests run in a process of its own: `python kernel_scenarios.py NAME ARGUMENTS`.

`ARGUMENTS` is a JSON list, and the last line of the output is the function's result as JSON.
"""

import hashlib
import json
import os
import sys
from pathlib import Path
lazy import resource

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
lazy import guard_pages
lazy from numba.core import event
lazy from primitive_inputs import find_kernel_calls

import jaxols
from jaxols._ops.cross_products import compute_gram
lazy from jaxols._ops.cpu import compiler


def make_data(*shape, dtype=np.float32, k=2):
    """`X` of this shape and `y`. No BLAS is used, whose bits could depend on the threads."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape)
    return X.astype(dtype), (X[..., :1] + rng.normal(size=(*shape[:-1], k))).astype(dtype)


def hash_arrays(tree):
    data = b"".join(np.asarray(a).tobytes() for a in jax.tree.leaves(tree))
    return hashlib.sha256(data).hexdigest()


def fit_small_problem():
    """Return the coefficients of a fit, after comparing them with NumPy's."""
    X, y = make_data(101, 5)
    coef = np.asarray(jax.jit(jaxols.fit)(X, y).coef)
    expected = np.linalg.lstsq(X - X.mean(0, float), y - y.mean(0, float))[0]
    assert np.linalg.norm(coef - expected) <= np.finfo(np.float32).eps * np.linalg.norm(expected)
    return coef


def multiply_small_matrix():
    matrix = np.arange(35.0).reshape(7, 5)
    with jax.enable_x64(True):
        gram = np.asarray(compute_gram(matrix))
    np.testing.assert_array_equal(gram, matrix.T @ matrix)
    return gram


def list_compilations(*function_names):
    """Call these functions of this module, and list the functions that Numba compiles."""
    with event.install_recorder("numba:run_pass") as recorder:
        digests = [hash_arrays(globals()[name]()) for name in function_names]
    compiled = sorted({record.data["qualname"] for _, record in recorder.buffer})
    return {"compiled": compiled, "digests": digests, "package": jaxols.__file__}


def check_guard_pages():
    jax.config.update("jax_enable_x64", True)
    return {"program_count": guard_pages.check_kernels(), "lanes": compiler.LANES}


def hash_fits(cpus):
    """Fit on the given `cpus`, and return a digest of each result and the size of XLA's pool."""
    os.sched_setaffinity(0, cpus)
    jax.config.update("jax_enable_x64", True)
    problems = {
        "tall": ((40_009, 7), np.float32, 2),
        "few float64 elements": ((2, 10_007, 13), np.float64, 1),
        "many columns": ((701, 301), np.float32, 50),
        "batch": ((1_021, 40, 5), np.float32, 1),
        "wide": ((67, 4_099), np.float32, 2),
        "few large elements": ((3, 9_001, 17), np.float32, 1),
    }
    digests = {}
    for name, (shape, dtype, k) in problems.items():
        X, y = make_data(*shape, dtype=dtype, k=k)
        fit = jax.jit(jaxols.fit if len(shape) == 2 else jax.vmap(jaxols.fit))
        dependent, correlated = X.copy(), X.copy()
        dependent[..., 3] = X[..., 0]
        correlated[..., 1] = X[..., 0] + 1e-4 * X[..., 1]
        for kind, data in {"regular": X, "dependent": dependent, "correlated": correlated}.items():
            result = fit(data, y)
            assert (np.asarray(result.status) == jaxols.Status.OK).all(), (name, kind)
            digests[f"{name}, {kind}"] = hash_arrays(result)
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    return {"digests": digests, "thread_count": sum("XLAEigen" in name for name in names)}


def fit_under_memory_limit():
    """Return the error of a fit whose scratch memory exceeds the address space that is left."""
    expected = fit_small_problem()
    X, y = jax.device_put(make_data(2_501, 2_500, k=1))
    compiled = jax.jit(jaxols.fit).lower(X, y).compile()
    mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    # XLA's own buffers fit within this. The kernel needs over 100 MB more than they do.
    spare_bytes = compiled.memory_analysis().temp_size_in_bytes + 2**25
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes + spare_bytes, limits[1]))
    message = None
    try:
        jax.block_until_ready(compiled(X, y))
    except jax.errors.JaxRuntimeError as error:
        message = str(error)
    resource.setrlimit(resource.RLIMIT_AS, limits)
    np.testing.assert_array_equal(fit_small_problem(), expected)
    return message


def record_numba_imports():
    """Return, after each step, whether Numba or its LLVM binding has been imported."""
    X, y = make_data(101, 5)
    fit = jax.jit(lambda X, y: jaxols.fit(X, y).coef.sum())
    steps = {
        "import": lambda: None,
        "trace": lambda: jax.make_jaxpr(jax.vmap(jax.grad(fit)))(X[None], y[None]),
        "lower for CUDA": lambda: fit.trace(X, y).lower(lowering_platforms=("cuda",)),
        "export": lambda: jax.export.export(fit, platforms=("cpu",))(X, y),
        "lower for a CPU": lambda: fit.lower(X, y),
    }
    is_imported = {}
    for name, run_step in steps.items():
        run_step()
        is_imported[name] = not {"numba", "llvmlite"}.isdisjoint(sys.modules)
    return is_imported


def find_sharded_kernel_calls():
    """Return the kernels in programs for two devices, by how the program is partitioned."""
    jax.config.update("jax_num_cpu_devices", 2)
    spec, calls = PartitionSpec("devices"), {}

    def fit_coefficients(X, y):
        return jaxols.fit(X, y).coef

    def lower_sharded(function, mesh, arrays):
        return jax.jit(function).lower(*jax.device_put(arrays, NamedSharding(mesh, spec)))

    mesh = jax.make_mesh((2,), ("devices",), axis_types=(AxisType.Auto,))
    calls["automatic"] = lower_sharded(fit_coefficients, mesh, make_data(100, 5)).as_text()
    batch, fit_batch = make_data(6, 100, 5), jax.vmap(fit_coefficients)
    mapped = jax.shard_map(fit_batch, mesh=mesh, in_specs=spec, out_specs=spec)
    lowered = lower_sharded(mapped, mesh, batch)
    calls["shard_map"] = lowered.as_text()
    actual = lowered.compile()(*jax.device_put(batch, NamedSharding(mesh, spec)))
    np.testing.assert_array_equal(actual, jax.jit(fit_batch)(*batch))
    return {name: sorted(find_kernel_calls(text)) for name, text in calls.items()}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
