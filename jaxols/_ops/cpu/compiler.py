"""Three ways to turn an annotated function into machine code, and the cache of that code.

A routine is compiled once and linked by name. Numba's own functions are instead copied into each
caller and optimised again there, which multiplies the compile time by the depth of the calls.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba import types
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin

from .structs import NUMBA_TYPES, disable_unrolling

_CPU_FEATURES = llvmlite.binding.get_host_cpu_features()
# float64 numbers in a vector. `JAXOLS_LANES` lets tests run the other width on any CPU.
LANES = int(os.environ.get("JAXOLS_LANES", 8 if _CPU_FEATURES.get("avx512f") else 4))
if LANES not in (4, 8):
    raise ValueError(f"JAXOLS_LANES must be 4 or 8, but is {LANES}. Unset it to use the default.")


def _hash_build() -> str:
    """Identify everything that the machine code depends on.

    Numba's cache notices a change only in a function's own file, and two processes that add
    different entries for one name can confuse them. So the hash is part of each cached name.
    """
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    target = LANES, llvmlite.binding.get_host_cpu_name(), _CPU_FEATURES.flatten()
    return hashlib.sha256(repr((sources, target, numba.__version__)).encode()).hexdigest()[:12]


_BUILD_HASH = _hash_build()
# LLVM knows only the addresses of the routines, which are freed with these objects.
_LOADED_ROUTINES: list[Any] = []


def _get_signature(function: Callable, skipped: int = 0) -> Any:
    annotations = [*function.__annotations__.values()][skipped:]
    *parameters, result = (NUMBA_TYPES[annotation] for annotation in annotations)
    return result(*parameters)


def compile_routine(function: Callable) -> Any:
    """Compile `function`, or load it from the cache. Other compiled code can call the result."""
    signature, symbol = _get_signature(function), f"jaxols_{function.__name__}"
    function.__qualname__ = f"{function.__name__}_{_BUILD_HASH}"
    try:
        routine = numba.cfunc(signature, cache=True, error_model="numpy")(function)
    except RuntimeError, OSError:  # No cache directory is writable, or the disk is full.
        routine = numba.cfunc(signature, error_model="numpy")(function)
    _LOADED_ROUTINES.append(routine)
    llvmlite.binding.add_symbol(symbol, routine.address)
    return types.ExternalFunction(symbol, signature)


def get_routine_address(routine: Any) -> int:
    return llvmlite.binding.address_of_symbol(routine.symbol)


def inline(function: Callable) -> Any:
    """For short loops, which are compiled into their callers for the types of each call."""
    options: Any = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(forceinline=True, error_model="numpy", **options)(function)


def define_intrinsic(generate: Callable, key: Any = None, signature: Any = None) -> Any:
    """Make a call to `key` emit the LLVM instructions of `generate(builder, *arguments)`.

    By default `key` is `generate` itself, and `signature` comes from its annotations.
    """
    key, signature = key or generate, signature or _get_signature(generate, skipped=1)
    template = type("Template", (ConcreteTemplate,), {"key": key, "cases": [signature]})
    infer_global(key, types.Function(template))

    @lower_builtin(key, *signature.args)
    def lower(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        disable_unrolling(builder)
        result = generate(builder, *arguments)
        return context.get_dummy_value() if signature.return_type == types.void else result

    return key
