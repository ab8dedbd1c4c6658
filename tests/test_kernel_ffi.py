"""The structs that the kernels read by offset, against jaxlib's `c_api.h`."""

import ctypes
import functools
import re

import jax
import numpy as np
import pytest
from primitive_inputs import find_kernel_calls

from jaxols._ops import ffi_version
from jaxols._ops.cpu import xla_ffi
from jaxols._ops.cpu.structs import NUMBA_TYPES, Int32, get_offset, get_size
from jaxols._ops.cross_products import compute_gram

C_NAMES = {
    xla_ffi.Api: "XLA_FFI_Api",
    xla_ffi.Metadata: "XLA_FFI_Metadata",
    xla_ffi.MetadataExtension: "XLA_FFI_Metadata_Extension",
    xla_ffi.CallFrame: "XLA_FFI_CallFrame",
    xla_ffi.Buffer: "XLA_FFI_Buffer",
    xla_ffi.ErrorCreateArgs: "XLA_FFI_Error_Create_Args",
    xla_ffi.ThreadPoolScheduleArgs: "XLA_FFI_ThreadPool_Schedule_Args",
    xla_ffi.ThreadPoolNumThreadsArgs: "XLA_FFI_ThreadPool_NumThreads_Args",
}
SCALAR_TYPES = {
    "size_t": ctypes.c_size_t,
    "int": ctypes.c_int,
    "int64_t": ctypes.c_int64,
    "uint32_t": ctypes.c_uint32,
}
HEADER = re.sub(r"//.*|/\*(?s:.*?)\*/", "", ffi_version.read_ffi_header())


@functools.cache
def parse_type(name):
    """Return the `ctypes` type for a C type of the header. `ctypes` lays out the structs."""
    if "*" in name:
        return ctypes.c_void_p
    if name in SCALAR_TYPES:
        return SCALAR_TYPES[name]
    if re.search(rf"typedef enum {{[^}}]*}} {name};", HEADER):
        return ctypes.c_int
    if alias := re.search(rf"typedef (\w+) {name};", HEADER):
        return parse_type(alias[1])
    (body,) = re.findall(rf"struct {name} {{([^}}]*)}}", HEADER)
    body = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\)", r"void* \1", body)
    declarations = [line.rsplit(maxsplit=1) for line in body.split(";")[:-1]]
    fields = [(field, parse_type(c_type.strip())) for c_type, field in declarations]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def flatten_fields(struct, prefix="", start=0):
    """Yield `(name, offset, size)` for each scalar field, with nested names joined by `_`."""
    for name, c_type in struct._fields_:
        offset = start + getattr(struct, name).offset
        if issubclass(c_type, ctypes.Structure):
            yield from flatten_fields(c_type, f"{prefix}{name}_", offset)
        else:
            yield prefix + name, offset, ctypes.sizeof(c_type)


def test_every_struct_is_compared_with_the_header():
    classes = [value for value in vars(xla_ffi).values() if isinstance(value, type)]
    assert {cls for cls in classes if cls in NUMBA_TYPES} == set(C_NAMES)


@pytest.mark.parametrize("struct", C_NAMES, ids=C_NAMES.values())
def test_fields_have_the_names_offsets_and_sizes_of_the_header(struct):
    actual = [
        (name, get_offset(struct, name), 4 if annotation is Int32 else 8)
        for name, annotation in struct.__annotations__.items()
    ]
    c_struct = parse_type(C_NAMES[struct])
    assert actual == list(flatten_fields(c_struct))[: len(actual)]
    if C_NAMES[struct].endswith("_Args"):  # The kernels allocate these, and XLA reads all of them.
        assert get_size(struct) == ctypes.sizeof(c_struct) <= 64


def test_constants_and_version_are_those_of_the_header():
    def read_constant(name):
        (value,) = re.findall(rf"\b{name} (?:= )?(\d+)", HEADER)
        return int(value)

    assert read_constant("XLA_FFI_Extension_Metadata") == xla_ffi.METADATA_EXTENSION
    assert read_constant("XLA_FFI_Error_Code_RESOURCE_EXHAUSTED") == xla_ffi.RESOURCE_EXHAUSTED
    assert read_constant("XLA_FFI_API_MAJOR") == ffi_version.FFI_VERSION[0]
    assert read_constant("XLA_FFI_API_MINOR") >= ffi_version.FFI_VERSION[1]


@pytest.mark.parametrize(("macro", "has_kernel"), [("MAJOR", False), ("MINOR", True)])
def test_reference_is_taken_only_if_the_major_version_differs(monkeypatch, x64, macro, has_kernel):
    header, count = re.subn(rf"(#define XLA_FFI_API_{macro}) \d+", r"\1 99", HEADER)
    assert count == 1
    monkeypatch.setattr(ffi_version, "read_ffi_header", lambda: header)
    matrix = np.arange(35.0).reshape(7, 5)
    ffi_version.is_ffi_compatible.cache_clear()
    try:
        # A new function has no cached lowering.
        lowered = jax.jit(lambda matrix: compute_gram(matrix)).lower(matrix)
    finally:
        ffi_version.is_ffi_compatible.cache_clear()
    assert bool(find_kernel_calls(lowered.as_text())) == has_kernel
    np.testing.assert_array_equal(lowered.compile()(matrix), matrix.T @ matrix)
