"""Costs other than a warm call's time: `python -m benchmarks.costs [--save FILE]`.

Each time is the median of a few fresh processes.
"""

import argparse
import functools
import importlib
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxols

from . import fits, machine

PROCESSES = 3
ROW_COUNTS = 97, 211, 401, 809, 1601, 3203, 6397, 12_799


def _make_rows(shape, dtype="float32"):
    X = fits.make_columns(np.random.default_rng(0), shape).astype(dtype)
    return X, X.sum(-1) + np.sin(9 * X[..., 0])


def _differentiate(solve):
    return jax.grad(lambda X, y: jax.tree.leaves(solve(X, y))[0].sum())


def _fit_estimator(X, y):
    return importlib.import_module("jaxols.sklearn").LinearRegression().fit(X, y)


# How a solver is transformed, and the shapes that it is then called on.
TRANSFORMS = {
    "Under `jit`, 1,009 x 10": (jax.jit, [(1009, 10)]),
    "Under `vmap`, 257 fits of 101 x 10": (lambda f: jax.jit(jax.vmap(f)), [(257, 101, 10)]),
    "Under `grad`, 1,009 x 10": (lambda f: jax.jit(_differentiate(f)), [(1009, 10)]),
    f"Eager, {len(ROW_COUNTS)} numbers of rows in all": (
        lambda f: f,
        [(n, 10) for n in ROW_COUNTS],
    ),
}
ENTRY_POINTS = {
    "`fit`": jaxols.fit,
    "`infer`": jaxols.infer,
    "`ridge_path`": lambda X, y: jaxols.ridge_path(X, y, np.geomspace(1e-3, 1e3, 7)),
    "`lasso_path`": jaxols.lasso_path,
    "`rolling`": lambda X, y: jaxols.rolling(X, y, 100),
    "`grouped`": lambda X, y: jaxols.grouped(X, y, np.arange(len(X)) % 7),
    "`LinearRegression`": _fit_estimator,
}
SCRATCH = {
    "700,003 x 37": (jaxols.fit, (700_003, 37), "float32"),
    "700,003 x 37, bfloat16": (jaxols.fit, (700_003, 37), jnp.bfloat16),
    "20,011 x 700": (jaxols.fit, (20_011, 700), "float32"),
    "8,191 fits of 40 x 20": (jax.vmap(jaxols.fit), (8191, 40, 20), "float32"),
    "509 x 16,001": (jaxols.fit, (509, 16_001), "float32"),
    "Gradient of `rolling`, 100,003 x 50, window 250": (
        _differentiate(functools.partial(jaxols.rolling, window=250)),
        (100_003, 50),
        "float32",
    ),
}
CORES = (300_007, 37), (20_011, 700), (8191, 40, 20), (1021, 512, 32)


def _time_first_calls(function, shapes, dtype):
    jax.config.update("jax_enable_x64", dtype == "float64")
    arrays = [_make_rows(shape, dtype) for shape in shapes]
    jnp.zeros(1).block_until_ready()  # Starts the backend.
    start = time.perf_counter()
    for X, y in arrays:
        jax.block_until_ready(function(X, y))
    return time.perf_counter() - start


def _time_transform(name, is_jaxols):
    """The first calls of new shapes, in a process that has already fitted another shape."""
    transform, shapes = TRANSFORMS[name]
    function = transform(jaxols.fit if is_jaxols else jnp.linalg.lstsq)
    _time_first_calls(function, [(*shapes[0][:-2], 89, 7)], "float32")
    return _time_first_calls(function, shapes, "float32")


def _time_kernel_loading(name, cache_directory):
    """How much longer the first shape of a process takes than the second."""
    os.environ["NUMBA_CACHE_DIR"] = cache_directory
    transform, shapes = TRANSFORMS[name]
    first, second = (
        _time_first_calls(transform(jaxols.fit), [(*shapes[0][:-1], p)], "float32") for p in (9, 10)
    )
    return first - second


def _time_entry_point(name, dtype):
    importlib.import_module("jaxols.sklearn")
    return _time_first_calls(ENTRY_POINTS[name], [(1009, 10)], dtype)


def _time_on_cores(shape, count):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    fit = jax.jit(fits.use_highest_precision(jaxols.fit, len(shape) > 2))
    arrays = jax.device_put(_make_rows(shape))
    times = timeit.repeat(lambda: jax.block_until_ready(fit(*arrays)), number=1, repeat=21)
    return statistics.median(times)


def _time_in_new_processes(function, *args, processes=PROCESSES):
    """The median time, and its relative deviation."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        times = [pool.apply(function, args) for _ in range(processes)]
    median = statistics.median(times)
    return median, statistics.median(abs(t - median) for t in times) / median


def _format_comparison(a, b, unit):
    return f"{unit(a[0])} | {unit(b[0])} | {a[0] / b[0]:.1f} ±{np.hypot(a[1], b[1]):.0%}"


def generate_lines():
    seconds, milliseconds = "{:.2f} s".format, lambda t: f"{1e3 * t:.0f} ms"
    yield "| First call of a new shape, float32 | `fit` | `jnp.linalg.lstsq` | Ratio |"
    yield "|---|--:|--:|--:|"
    for name in TRANSFORMS:
        jaxols_result, peer_result = (
            _time_in_new_processes(_time_transform, name, is_jaxols) for is_jaxols in (True, False)
        )
        yield f"| {name} | {_format_comparison(jaxols_result, peer_result, seconds)} |"
    yield "\n| Added to the first fit of a process | New machine | Later process |\n|---|--:|--:|"
    for name in [*TRANSFORMS][:2]:
        with tempfile.TemporaryDirectory() as directory:
            durations = [
                _time_in_new_processes(_time_kernel_loading, name, directory, processes=n)[0]
                for n in (1, PROCESSES)
            ]
        yield f"| {name} | {' | '.join(map(seconds, durations))} |"
    yield "\n| First eager call, 1,009 x 10 | float32 | float64 |\n|---|--:|--:|"
    for name in ENTRY_POINTS:
        durations = (
            _time_in_new_processes(_time_entry_point, name, dtype, processes=1)[0]
            for dtype in ("float32", "float64")
        )
        yield f"| {name} | {' | '.join(map(seconds, durations))} |"
    yield "\n| Warm call, float32 | One core | Two cores | Ratio |\n|---|--:|--:|--:|"
    for shape in CORES:
        one, two = (
            _time_in_new_processes(_time_on_cores, shape, count, processes=2) for count in (1, 2)
        )
        yield f"| {fits.format_shape(shape)} | {_format_comparison(one, two, milliseconds)} |"
    yield "\n| Under `jit` | Scratch memory / X |\n|---|--:|"
    for name, (function, shape, dtype) in SCRATCH.items():
        X, y = (jax.ShapeDtypeStruct(s, dtype) for s in (shape, shape[:-1]))
        scratch = jax.jit(function).lower(X, y).compile().memory_analysis().temp_size_in_bytes
        yield f"| {name} | {scratch / (X.size * X.dtype.itemsize):.2f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, help="write the figures to this JSON file")
    options = parser.parse_args()
    machine.prepare_environment()
    table = []
    print(machine.describe_machine(), end="\n\n")
    for line in generate_lines():
        print(line, flush=True)
        table.append(line)
        if options.save:
            run = {"machine": machine.describe_machine(), "costs": "\n".join(table)}
            options.save.write_text(json.dumps(run))


if __name__ == "__main__":
    main()
