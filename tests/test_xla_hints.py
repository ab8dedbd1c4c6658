"""Each hint still changes the program that XLA compiles for a CPU, and changes no value.

If the half of a test without the hint fails, XLA has changed and the hint may no longer be needed.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from programs import make_spec

from jaxols._execution.xla_hints import fuse_outputs, isolate_reduction, materialize_once

cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="The hints are for a CPU.")


def no_hint(a):
    return a


def compiled(function, hint, *args):
    return jax.jit(lambda *args: function(hint, *args)).lower(*args).compile().as_text()


def get_library_operations(program):
    """Return the operations inside the custom fusions, which XLA delegates to its library."""
    operations = set()
    for name in re.findall(r"kind=kCustom, calls=(%[\w.-]+)", program):
        body = re.search(rf"^{re.escape(name)} .*?^}}", program, re.MULTILINE | re.DOTALL)[0]
        operations.update(re.findall(r"\} ([a-z-]+)\(", body))
    return operations - {"parameter"}


@cpu_only
@pytest.mark.parametrize(("kind", "parts"), [(np.float32, 1), (np.complex64, 2)])
def test_materialize_once_avoids_recomputation_in_each_consumer(kind, parts):
    def broadcast_to_three_consumers(hint, a, *matrices):
        shared = hint(a - 1)
        return [matrix * shared[None] for matrix in matrices]

    def count_computations(hint):
        args = make_spec(64, dtype=kind), *(make_spec(n, 64, dtype=kind) for n in (128, 256, 512))
        return len(
            re.findall(r" (?:add|subtract)\(", compiled(broadcast_to_three_consumers, hint, *args))
        )

    assert count_computations(no_hint) == 3
    assert 1 <= count_computations(materialize_once) <= parts


@cpu_only
def test_fuse_outputs_produces_one_kernel():
    def compute_three_outputs(hint, a, b):
        return hint((a + b, a * b, a > b))

    def count_kernels(hint):
        return compiled(compute_three_outputs, hint, make_spec(11), make_spec(11)).count(" fusion(")

    assert (count_kernels(no_hint), count_kernels(fuse_outputs)) == (3, 1)


def test_fuse_outputs_changes_no_value(dtype):
    info = np.finfo(dtype)
    real = np.array([0, 1 + info.eps, info.tiny, info.max, -np.inf, np.nan], dtype)
    arrays = real, real.reshape(2, 3) > 1, np.int32(-7), real[:3] * (1 - 1j)
    for actual, a in zip(jax.jit(fuse_outputs)(arrays), arrays, strict=True):
        np.testing.assert_array_equal(actual, a, strict=True)


def shift_then_sum(hint, X, v):
    return hint(X - v[None]).sum(0)


def sum_then_scale(hint, X, v):
    return hint(X.sum(1))[:, None] * v[None]


@cpu_only
@pytest.mark.parametrize("function", [shift_then_sum, sum_then_scale])
def test_isolate_reduction_keeps_broadcasts_out_of_the_reduction_kernel(function):
    args = make_spec(4096, 64), make_spec(64)
    assert {"reduce", "broadcast"} <= get_library_operations(compiled(function, no_hint, *args))
    assert get_library_operations(compiled(function, isolate_reduction, *args)) == {"reduce"}


@pytest.mark.parametrize("hint", [materialize_once, isolate_reduction])
def test_a_hint_changes_no_value(hint, dtype):
    info = np.finfo(dtype)
    real = np.array([0, -0.0, 1 + info.eps, info.tiny, info.max, -np.inf, np.nan], dtype)
    pairs = np.stack([real, real[::-1]], 1).view(np.result_type(dtype, np.complex64))
    for a in real, pairs:
        actual = np.asarray(jax.jit(hint)(jnp.asarray(a)))
        assert actual.dtype == a.dtype
        actual, a = actual.view(dtype), a.view(dtype)
        np.testing.assert_array_equal(actual, a)
        np.testing.assert_array_equal(np.signbit(actual[a == 0]), np.signbit(a[a == 0]))
