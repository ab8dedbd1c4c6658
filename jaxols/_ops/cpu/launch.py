"""Calls a kernel from a JAX program: registers it with XLA, and writes the plan of each call."""

import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .compiler import compile_routine, get_routine_address
from .handler import ALIGNMENT, handle_call
from .memory import get_symbol_address
from .structs import Pointer, get_offset, get_size
from .task import Task
from .xla_ffi import CallFrame


class Scratch(NamedTuple):
    """An array of 8-byte numbers. It is zero for a thread's first element, and is then reused."""

    size: int


class Output(NamedTuple):
    """A float64 result of this shape for each element."""

    shape: tuple[int, ...]


class InPlace(NamedTuple):
    """An operand that the kernel overwrites with a result. XLA copies it if it is read later."""

    array: Array


@dataclasses.dataclass(frozen=True)
class Stage:
    """What a part of a kernel needs. `a | b` is what a kernel with both parts needs."""

    # By `Task` field: a number, an operand, one of the three records above, or None for null.
    fields: dict[str, Any]
    cycles: int = 0  # An estimate of its time.
    worker_size: int = 0  # float64 numbers of scratch memory for each thread.
    piece_count: int = 1  # The most threads that it can use.

    def __or__(self, other: Stage) -> Stage:
        return Stage(
            self.fields | other.fields,
            self.cycles + other.cycles,
            max(self.worker_size, other.worker_size),
            max(self.piece_count, other.piece_count),
        )


@functools.cache
def _register(kernel: Callable[[Task], None]) -> str:
    """Compile or load `kernel`, and return the name of its FFI target."""
    name = compile_routine(kernel).symbol

    # Its closure is part of its key in the cache, so it holds the name and not the routine.
    def handle(frame: CallFrame) -> int:
        return handle_call(frame, get_symbol_address(name))

    handle.__name__ = f"handle_{kernel.__name__}"
    address = get_routine_address(compile_routine(handle))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(address)))
    return name


def _align(byte_count: int) -> int:
    return byte_count + -byte_count % ALIGNMENT


def _check_sizes(fields: dict[str, Any]) -> None:
    """A kernel reads raw memory, so an operand that is too small must never reach it."""
    n, m, k = (fields.get(name, 0) for name in "nmk")
    p = fields.get("column_count", m - 1)
    sizes = dict(X=n * p, X_low=n * p, weights=n, input_gram=m * m, input_tolerance=m)
    sizes |= dict.fromkeys(["y", "input_vectors", "input_vectors_low"], n * k)
    sizes |= dict.fromkeys(
        ["input_shift_x", "input_scale_x", "input_direction", "input_margins"], p
    )
    sizes |= dict.fromkeys(["input_shift_y", "input_scale_y", "input_squares", "input_active"], k)
    sizes |= dict.fromkeys(["input_cross", "input_high", "input_low"], m * k)
    sizes["input_ridge"] = p if fields.get("ridge_step") else 1
    sizes |= {f"input_{name}_low": sizes[f"input_{name}"] for name in ("gram", "cross", "squares")}
    chunk_count = -(-n // fields.get("chunk_length", 1))
    sizes |= dict(input_segment=4, input_records=chunk_count * fields.get("record_size", 0))
    count = fields.get("factor_count", 0)
    sizes |= dict(input_factors=count, input_modes=count, input_starts=3 * m * count)
    sizes |= dict(input_slope=m, input_lower=m, input_upper=m)
    for name, value in fields.items():
        array = value.array if isinstance(value, InPlace) else value
        if isinstance(array, Array) and array.size != sizes[name]:
            raise ValueError(
                f"{name} must have {sizes[name]} entries, but has shape {array.shape}."
            )


def launch(kernel: Callable[[Task], None], stage: Stage, group_size: int = 1) -> dict[str, Array]:
    """Run `kernel` on a `Task` with the fields of `stage`, and return its outputs by field name.

    Under `vmap`, one call serves the batch, and operands that the batch shares are not copied.
    `kernel` then gets up to `group_size` consecutive tasks at a time.
    """
    _check_sizes(stage.fields)
    task, task_bytes = np.zeros(get_size(Task) // 8, np.int64), _align(get_size(Task))
    operands: list[Array] = []
    outputs: dict[str, Any] = {}
    aliases = {}
    operand_words, output_words, scratch_words = (list[int]() for _ in range(3))
    for name, value in stage.fields.items():
        word, kind = get_offset(Task, name) // 8, Task.__annotations__[name]
        if isinstance(value, Scratch):
            scratch_words += [word, task_bytes]
            task_bytes += _align(8 * value.size)
        elif isinstance(value, Output):
            outputs[name] = jax.ShapeDtypeStruct(value.shape, np.float64)
            output_words += [word, 8 * math.prod(value.shape)]
        elif isinstance(value, InPlace):
            aliases[1 + len(operands)] = len(outputs)
            operands.append(value.array)
            outputs[name] = jax.ShapeDtypeStruct(value.array.shape, value.array.dtype)
            for words in operand_words, output_words:
                words.extend([word, value.array.size * value.array.dtype.itemsize])
        elif isinstance(value, Array):
            operands.append(value.astype(np.float64) if kind is Pointer else value)
            operand_words += [word, value.size * operands[-1].dtype.itemsize]
        elif value is not None:
            task.view(np.float64 if kind is float else np.int64)[word] = value
    worker_bytes, scratch_count = _align(8 * stage.worker_size), len(scratch_words) // 2
    head = stage.cycles, stage.piece_count, group_size, task_bytes, worker_bytes, scratch_count
    plan = np.array([*head, *task, *operand_words, *output_words, *scratch_words], np.int64)
    call = jax.ffi.ffi_call(
        _register(kernel),
        [*outputs.values()],
        vmap_method="broadcast_all" if aliases else "expand_dims",
        input_output_aliases=aliases,
    )
    return dict(zip(outputs, call(plan, *operands), strict=True))


def count_pieces(limit: float) -> int:
    """The largest power of two up to `limit` and 64. It must depend on the shapes alone."""
    return 2 ** int(math.log2(min(max(limit, 1), 64)))
