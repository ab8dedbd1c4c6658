"""Runs the GPU kernels on a CPU, in Triton's interpreter, from inside a JAX program."""

import functools
import math
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jax import lax
from triton.language import core  # noqa: F401  The interpreter patches the modules imported here.
from triton.runtime import interpreter

_ELEMENT_TYPES = {
    "bool": tl.int8,
    "bfloat16": tl.bfloat16,
    "float16": tl.float16,
    "float32": tl.float32,
    "float64": tl.float64,
}
_LOCK = threading.Lock()  # The interpreter has global state.
_interpret = functools.cache(interpreter.InterpretedFunction)


def _call_device_function(function, *args, **kwargs):
    return _interpret(function.fn).rewrite()(*args, **kwargs)


def _run_program(call: tl.constexpr):
    call()


def _to_kernel_argument(value, dtype):
    """As in a compiled call, an integer 1 is a constant and a float is rounded to float32."""
    if dtype is not None:
        data, kind = np.uint64([value.ctypes.data]), tl.pointer_type(_ELEMENT_TYPES[dtype.name])
    elif isinstance(value, float):
        data, kind = np.float32([value]), tl.float32
    elif value == 1:
        return tl.constexpr(1)
    else:
        data, kind = np.int32([value]), tl.int32
    return tl.tensor(interpreter.TensorHandle(data, kind), kind)


def _check_bounds(method_name, mask_index, buffers):
    """Patch a load or a store to fail on any address outside `buffers`."""
    method = getattr(interpreter.interpreter_builder, method_name)
    starts = np.uint64([a.ctypes.data for a in buffers])
    ends = starts + np.uint64([a.nbytes for a in buffers])

    def access(*args):
        addresses = args[0].data[args[mask_index].data.astype(bool)].reshape(-1, 1)
        if not ((starts <= addresses) & (addresses < ends)).any(1).all():
            raise IndexError(f"{method_name} is out of bounds")
        return method(*args)

    return mock.patch.object(interpreter.interpreter_builder, method_name, access)


def interpret_call(*operands, kernel, out_type, grid, **options):
    """Replaces `jax_triton.triton_call`. Entries that the kernel does not write are NaN."""
    leaves, structure = jax.tree.flatten(operands)
    dtypes = [a.dtype if isinstance(a, jax.Array) else None for a in leaves]
    scalars = [a if dtype is None else None for a, dtype in zip(leaves, dtypes, strict=True)]
    constants = {name: value for name, value in options.items() if name in kernel.arg_names}

    def run_kernel(*input_bytes):
        inputs = [np.array(a) for a in input_bytes]
        outputs = [np.full(math.prod(spec.shape), np.nan) for spec in out_type]
        remaining = iter(inputs)
        arguments = structure.unflatten(
            _to_kernel_argument(next(remaining) if scalar is None else scalar, dtype)
            for scalar, dtype in zip(scalars, dtypes, strict=True)
        )
        arguments += tuple(_to_kernel_argument(a, a.dtype) for a in outputs)
        with (
            _LOCK,
            np.errstate(all="ignore"),
            mock.patch.object(triton.JITFunction, "__call__", _call_device_function),
            _check_bounds("create_masked_load", 1, inputs),
            _check_bounds("create_masked_store", 2, outputs),
        ):
            _interpret(_run_program)[(grid,)](lambda: kernel(*arguments, **constants))
        return [
            a.view(np.uint8).reshape(*s.shape, 8) for a, s in zip(outputs, out_type, strict=True)
        ]

    # Arrays travel as bytes, since a callback's thread would round float64 to float32.
    arrays = [a for a in leaves if isinstance(a, jax.Array)]
    input_bytes = [
        lax.bitcast_convert_type(a.astype(jnp.uint8) if a.dtype == bool else a, jnp.uint8)
        for a in arrays
    ]
    byte_types = [jax.ShapeDtypeStruct((*spec.shape, 8), jnp.uint8) for spec in out_type]
    output_bytes = jax.pure_callback(run_kernel, byte_types, *input_bytes)
    return [lax.bitcast_convert_type(a, jnp.float64) for a in output_bytes]
