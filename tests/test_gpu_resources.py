"""Every configuration of the Triton kernels fits its target GPUs' resources. No GPU is needed."""

import functools
import re
import subprocess

import jax
import jax.numpy as jnp
import pytest

from jaxols._arrays import double_precision
from jaxols._execution.rows import bound_reference_summation_error
from jaxols._ops.gpu import configs
from jaxols._ops.records import Rows, Transform
from jaxols._solvers.direct.attempt import get_tolerances

pytestmark = pytest.mark.slow

jax_triton = pytest.importorskip("jax_triton", reason="jaxols[cuda] is not installed")
triton = pytest.importorskip("triton")
lowerings = pytest.importorskip("jaxols._ops.gpu.lowerings")

# By compute capability, the bytes of shared memory that one block may use.
MAX_SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
MAX_SPILLED_BYTES = 1024  # For each thread.
POINTER_TYPES = {"float32": "*fp32", "float64": "*fp64"}


def get_triton_type(value):
    if isinstance(value, int | float):
        return "fp32" if isinstance(value, float) else "i32"
    return POINTER_TYPES[value.dtype.name]


@pytest.fixture
def compile_kernel(monkeypatch):
    """Yield a function that traces a lowering, and compiles the named kernel that it calls."""
    sources = {}

    def record_call(*operands, kernel, out_type, name, num_warps, backend_options, **options):
        types = jax.tree.map(get_triton_type, (*operands, *out_type))
        constants = {key: value for key, value in options.items() if key in kernel.arg_names}
        signature = dict(zip(kernel.arg_names, types, strict=False))
        aligned = {
            tuple(key.idx for key in path): [["tt.divisibility", 16]]
            for path, kind in jax.tree.leaves_with_path(types)
            if kind.startswith("*")
        }
        signature |= dict.fromkeys(kernel.arg_names[len(types) :], "constexpr")
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        sources[name] = source, dict(backend_options, num_warps=num_warps)
        return [jnp.zeros(a.shape, a.dtype) for a in out_type]

    def compile_named(name, capability, function, *operands):
        jax.clear_caches()  # A cached trace would not call `record_call`.
        with double_precision():
            jax.eval_shape(jax.vmap(function), *operands)
        source, options = sources[name]
        target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
        return triton.compile(source, target, options)

    monkeypatch.setattr(jax_triton, "triton_call", record_call)
    yield compile_named
    jax.clear_caches()


def assert_within_resource_limits(kernel, capability, tmp_path):
    binary = tmp_path / "kernel.cubin"
    binary.write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary]
    usage = subprocess.check_output(command, text=True)
    assert int(re.search(r"STACK:(\d+)", usage)[1]) <= MAX_SPILLED_BYTES
    assert kernel.metadata.shared <= MAX_SHARED_BYTES[capability]


def describe(*shape, dtype="float64"):
    return jax.ShapeDtypeStruct(shape, dtype)


def describe_rows(p, dtype, batch_size=64, n=4096):
    """Return the shapes and dtypes of weighted `Rows`, which need the most registers."""
    shapes = (n, p), (n, 1), (n,)
    return Rows(*(describe(batch_size, *shape, dtype=dtype) for shape in shapes))


def list_max_column_counts(get_family, limit):
    """Return the largest column count in each family of configurations."""
    return [*{get_family(count): count for count in range(3, limit + 1)}.values()]


def get_gram_family(column_count):
    config = configs.choose_gram_config(64, 4096, column_count)
    return config.panel_widths[:1], config.warp_count, config.block_rows, config.stage_count


parametrize_capabilities = pytest.mark.parametrize(
    "capability", MAX_SHARED_BYTES, ids="sm_{}".format
)
ELIMINATION_COLUMN_COUNTS = list_max_column_counts(
    functools.partial(configs.choose_elimination_config, 64), configs.MAX_ELIMINATION_COLUMNS
)


@parametrize_capabilities
@pytest.mark.parametrize(
    "column_count", list_max_column_counts(get_gram_family, configs.MAX_GRAM_COLUMNS)
)
def test_the_gram_kernels_fit(compile_kernel, tmp_path, capability, column_count):
    is_narrow = configs.choose_gram_config(64, 4096, column_count).is_narrow
    kernel = compile_kernel(
        "narrow_gram_kernel" if is_narrow else "panel_gram_kernel",
        capability,
        functools.partial(lowerings.compute_cross_products, transform=None, intercept=True),
        describe_rows(column_count - 2, "float64"),
    )
    assert_within_resource_limits(kernel, capability, tmp_path)


@parametrize_capabilities
@pytest.mark.parametrize("column_count", ELIMINATION_COLUMN_COUNTS)
def test_the_solve_kernel_fits(compile_kernel, tmp_path, capability, column_count):
    """`factor_kernel` does a subset of `solve_kernel`'s work, with the same configurations."""
    p = column_count - 2
    options = dict(intercept=True, tolerances=get_tolerances("float32", p), invert=True)
    solve = functools.partial(lowerings.solve_normal_equations, **options)
    operands = describe_rows(p, "float32"), describe(64, p)
    kernel = compile_kernel("solve_kernel", capability, solve, *operands)
    assert_within_resource_limits(kernel, capability, tmp_path)


@parametrize_capabilities
def test_the_factor_kernel_compiles_for_two_columns(compile_kernel, tmp_path, capability):
    operands = describe(3, 2, 2), describe(3, 2)
    kernel = compile_kernel("factor_kernel", capability, lowerings.factor_gram, *operands)
    assert_within_resource_limits(kernel, capability, tmp_path)


@parametrize_capabilities
@pytest.mark.parametrize("p", [8, 32, 128])
def test_the_residual_kernel_fits_and_rounds_each_operation(
    compile_kernel, tmp_path, capability, p
):
    operands = describe_rows(p, "float64"), Transform(describe(64, p), describe(64, 1))
    kernel = compile_kernel(
        "residual_kernel",
        capability,
        lowerings.compute_residual_products,
        *(*operands, describe(64, p + 1, 1)),
    )
    assert_within_resource_limits(kernel, capability, tmp_path)
    # The assembler may fuse a product and a sum that state no rounding mode.
    assert "mul.rn.f64" in kernel.asm["ptx"] and "mul.f64" not in kernel.asm["ptx"]


@pytest.mark.parametrize("batch_size", [1, 7, 300, 10**6])
@pytest.mark.parametrize("column_count", [3, 10, 11, 50, configs.MAX_GRAM_COLUMNS])
def test_the_splits_cover_the_rows_with_sums_no_longer_than_the_references(
    batch_size, column_count
):
    for n in 1, 255, 257, 2049, 70_001, 8_000_003, 50_000_000, 2**33 + 1:
        config = configs.choose_gram_config(batch_size, n, column_count)
        group_count, splits_per_group = config.split_counts
        assert n <= group_count * splits_per_group * config.split_rows < 2 * n + 512
        assert config.bound_summation_error(n) <= bound_reference_summation_error(n, column_count)
