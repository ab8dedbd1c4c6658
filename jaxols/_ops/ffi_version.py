"""The version of XLA's foreign function interface whose structs the CPU kernels read."""

import functools
import re
from importlib.resources import files

FFI_VERSION = 0, 6


def read_ffi_header() -> str:
    return (files("jaxlib") / "include/xla/ffi/api/c_api.h").read_text()


@functools.cache
def is_ffi_compatible() -> bool:
    """XLA raises the major version when it changes the layout of a struct."""
    return re.findall(r"#define XLA_FFI_API_MAJOR (\d+)", read_ffi_header()) == [
        str(FFI_VERSION[0])
    ]
