"""Which programs call the CPU kernels, and which take the references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from primitive_inputs import Case, find_kernel_calls, make_rows
from programs import lower_for_cuda, make_spec
from subprocesses import run_scenario

import jaxols

pytestmark = pytest.mark.slow

DTYPES = np.float32, np.float64, jnp.bfloat16


def fit_coefficients(X, y):
    return jaxols.fit(X, y).coef


def map_shards(function):
    mesh = jax.make_mesh((1,), ("devices",), axis_types=(jax.sharding.AxisType.Auto,))
    axis = PartitionSpec("devices")
    return jax.shard_map(function, mesh=mesh, in_specs=axis, out_specs=axis)


TRANSFORMS = {
    "jit": lambda function: function,
    "vmap": jax.vmap,
    "grad": lambda function: jax.grad(lambda X, y: function(X, y).sum(), (0, 1)),
    "shard_map": map_shards,
}


@pytest.mark.parametrize("X_dtype", DTYPES)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_default_fit_calls_the_fused_kernel(name, X_dtype):
    shape = (3, 101) if name == "vmap" else (101,)
    y_dtype = np.float64 if X_dtype == np.float64 else np.float32
    with jax.enable_x64(X_dtype == np.float64):
        function = jax.jit(TRANSFORMS[name](fit_coefficients))
        lowered = function.lower(
            make_spec(*shape, 5, dtype=X_dtype), make_spec(*shape, dtype=y_dtype)
        )
    assert any("normal_equations" in name for name in find_kernel_calls(lowered.as_text()))


@pytest.mark.parametrize("X_dtype", DTYPES)
def test_eager_fit_calls_kernels(rng, tmp_path, X_dtype):
    """JAX writes each program to `jax_dump_ir_to` when it compiles it."""
    X, y, _ = make_rows(rng, Case(101, 5, 1, X_dtype))
    jax.clear_caches()
    previous = jax.config.values["jax_dump_ir_to"]
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        with jax.enable_x64(X_dtype == np.float64):
            jaxols.fit(X, y)
    finally:
        jax.config.update("jax_dump_ir_to", previous)
    assert any(find_kernel_calls(path.read_text()) for path in tmp_path.glob("*.mlir"))


@pytest.mark.parametrize(
    ("function", "shape"),
    [(lambda X, y: jaxols.lstsq(X, y)[0], (101, 5)), (fit_coefficients, (5, 101))],
    ids=["lstsq", "wide"],
)
def test_lstsq_and_wide_fits_call_kernels(function, shape):
    assert find_kernel_calls(
        jax.jit(function).lower(make_spec(*shape), make_spec(shape[0])).as_text()
    )


def test_export_and_cuda_take_the_reference_after_a_cpu_program_took_the_kernel():
    function, operands = jax.jit(fit_coefficients), (make_spec(101, 5), make_spec(101))
    assert find_kernel_calls(function.lower(*operands).as_text())
    exported = jax.export.export(function, platforms=("cpu",))(*operands)
    assert not find_kernel_calls(exported.mlir_module())
    assert not find_kernel_calls(lower_for_cuda(fit_coefficients, *operands))


def test_complex_data_takes_the_reference():
    operands = make_spec(101, 5, dtype=np.complex64), make_spec(101, dtype=np.complex64)
    assert not find_kernel_calls(jax.jit(fit_coefficients).lower(*operands).as_text())


def test_two_devices_call_kernels_inside_shard_map_only():
    calls = run_scenario("find_sharded_kernel_calls")
    assert calls["shard_map"] and not calls["automatic"]
