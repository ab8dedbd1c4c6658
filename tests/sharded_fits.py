"""Fits sharded arrays on four simulated devices, and prints the results as JSON."""

import json
import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxols

COLLECTIVE = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\S*\("


def get_max_collective_size(compiled):
    """Return the largest element count of any collective operation in `compiled`."""
    shapes = (re.findall(r"\[([\d,]*)\]", m) for m in re.findall(COLLECTIVE, compiled.as_text()))
    return max(
        sum(math.prod(map(int, re.findall(r"\d+", s))) for s in operand_shapes)
        for operand_shapes in shapes
    )


def run(function, kind, dtype, shapes, specs):
    """Return `(X, y, result, collective_size)`. Two nearly equal columns force refinement."""
    rng = np.random.default_rng(0)
    X, y = (rng.normal(size=shape) for shape in shapes)
    X[..., 1] = X[..., 0] + 1e-3 * X[..., 1]
    arrays = X.astype(dtype), y.astype(dtype)
    mesh = jax.make_mesh((4,), ("devices",), axis_types=(kind,))
    sharded = [
        jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)
    ]
    compiled = jax.jit(function).lower(*sharded).compile()
    return *(a.astype(float) for a in arrays), compiled(*sharded), get_max_collective_size(compiled)


def inverse(X):
    return np.linalg.pinv(X - X.mean(-2, keepdims=True))


def summary(actual, expected, collective_size):
    error = np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)
    return {"error": error, "traffic": collective_size, "sharded": not actual.is_fully_replicated}


def coef(X, y):
    return jaxols.fit(X, y).coef


def by_hand(X, y):
    """Under `shard_map`, fit the merged moments of all devices, and a batch of local rows."""

    def fit_shard(X, y):
        merged = jaxols.Moments.of(X, y).merge_across("devices")
        return merged.fit().coef, jax.vmap(coef)(X.reshape(-1, 1000, 2), y.reshape(-1, 1000))

    mesh, row_spec = jax.typeof(X).sharding.mesh, P("devices")
    return jax.shard_map(fit_shard, mesh=mesh, in_specs=row_spec, out_specs=(P(), row_spec))(X, y)


def checks():
    row_specs, tall_shapes = (P("devices"),) * 2, ((12_000, 2), (12_000,))
    X, y, actual, collective_size = run(coef, AxisType.Auto, np.float32, tall_shapes, row_specs)
    yield "rows", summary(actual, inverse(X) @ y, collective_size)

    with jax.enable_x64(True):
        gradient = jax.grad(lambda X, y: coef(X, y)[0], (0, 1))
        for kind in (AxisType.Auto, AxisType.Explicit):
            X, y, actual, collective_size = run(gradient, kind, np.float64, tall_shapes, row_specs)
            yield f"gradient, {kind.name}", summary(actual[1], inverse(X)[0], collective_size)

    shapes, specs = ((3000, 2), (3000, 8)), (P(), P(None, "devices"))
    X, y, actual, collective_size = run(coef, AxisType.Auto, np.float32, shapes, specs)
    yield "targets", summary(actual, inverse(X) @ y, collective_size)

    shapes = (512, 12, 2), (512, 12, 1)
    X, y, actual, collective_size = run(
        jax.vmap(coef), AxisType.Explicit, np.float32, shapes, row_specs
    )
    yield "batch", summary(actual, inverse(X) @ y, collective_size)

    X, y, actual, collective_size = run(by_hand, AxisType.Auto, np.float32, tall_shapes, row_specs)
    yield "merge_across", summary(actual[0], inverse(X) @ y, collective_size)
    expected = inverse(X.reshape(-1, 1000, 2)) @ y.reshape(-1, 1000, 1)
    yield "shard_map", summary(actual[1], expected[..., 0], collective_size)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    print(json.dumps(dict(checks())))
