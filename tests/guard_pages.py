"""Runs each kernel on arrays that adjoin an unreadable page. A load outside one is a crash.

XLA uses a buffer in place only if it starts at a multiple of 64 bytes. So that arrays of odd sizes
can also end at a page, they come in batches of 32.
"""

import ctypes
import mmap
import re

import jax
import numpy as np
from primitive_inputs import (
    DTYPES,
    ROW_OPERATIONS,
    Case,
    assert_identical,
    jit_unoptimized,
    make_gram,
    make_operands,
    make_rows,
    stack_trees,
)

import jaxols
from jaxols._ops.factor import factor_gram

BATCH_SIZE = 32
_PROT_NONE = 0
_OPERATION_NAMES = [
    name for name in ROW_OPERATIONS if name not in ("given_transform", "stored_products")
]
_BATCHED_CASES = [
    Case(3, 1, 1, DTYPES[0], "weights"),
    Case(9, 2, 1, DTYPES[1]),
    Case(13, 3, 3, DTYPES[2], "weights", is_scaled=True),
    Case(21, 7, 1, DTYPES[3], "mask"),
    Case(131, 13, 1, DTYPES[1], "weights", is_scaled=True),
    Case(129, 41, 5, DTYPES[0]),
]
# Threads share its rows.
_UNBATCHED_CASE = Case(20_000, 5, 2, DTYPES[0], "weights")


def copy_between_guards(array, is_at_end):
    """Copy `array` to the start or the end of readable pages that lie between unreadable ones."""
    readable_bytes = array.nbytes + -array.nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, readable_bytes + 2 * mmap.PAGESIZE), np.uint8)
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for offset in (0, mmap.PAGESIZE + readable_bytes):
        assert protect(memory.ctypes.data + offset, mmap.PAGESIZE, _PROT_NONE) == 0
    start = mmap.PAGESIZE + (readable_bytes - array.nbytes) // 64 * 64 * is_at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    result = jax.device_put(copy, may_alias=True)
    assert result.unsafe_buffer_pointer() == copy.ctypes.data, "XLA copied the guarded array."
    return result


def assert_kernel_reads_parameter(program_text):
    """Assert that a kernel gets the program's first parameter, and not a copy of it."""
    entry = program_text[program_text.index("\nENTRY") :]
    names = set(re.findall(r"(%\S+) = \S+ parameter\(0\)", entry))
    for name, operand in re.findall(r"(%\S+) = \S+ bitcast\((%[^)]+)\)", entry):
        names |= {name} if operand in names else set()
    calls = re.findall(r'custom-call\(([^)]*)\), custom_call_target="jaxols_', entry)
    assert names & set(re.findall(r"%[^,\s]+", ",".join(calls))), entry


def check_function(function, operands):
    compiled = jit_unoptimized(function).lower(*operands).compile()
    assert jax.tree.leaves(operands)[0].nbytes % 64 == 0
    assert_kernel_reads_parameter(compiled.as_text())
    expected = compiled(*operands)
    for is_at_end in (False, True):
        guarded = jax.tree.map(lambda a, end=is_at_end: copy_between_guards(a, end), operands)
        assert_identical(compiled(*guarded), expected)


def check_kernels():
    """Return the number of programs that gave the same results on guarded operands."""
    rng, programs = np.random.default_rng(0), []
    for case in [*_BATCHED_CASES, _UNBATCHED_CASE]:
        is_batched = case in _BATCHED_CASES
        elements = [make_operands(rng, case) for _ in range(BATCH_SIZE if is_batched else 1)]
        # A dependence takes further passes over the rows.
        for rows, *_ in (elements[0], elements[-1]):
            rows.X[:, 0] = rows.X[:, -1]
        operands = stack_trees(elements) if is_batched else elements[0]
        for name in _OPERATION_NAMES:
            label, function = f"{name} {case}", ROW_OPERATIONS[name]
            programs.append((label, jax.vmap(function) if is_batched else function, operands))
    for m in (3, 5, 13):
        operands = stack_trees([make_gram(rng, m, [m - 1] * (i % 2)) for i in range(BATCH_SIZE)])
        programs.append((f"factor_gram {m}", jax.vmap(factor_gram), operands))
    X, y, _ = stack_trees([make_rows(rng, Case(5, 37, 2)) for _ in range(BATCH_SIZE)])
    programs.append(("wide fit", jax.vmap(lambda X, y: jaxols.fit(X, y, ridge=0.5).coef), (X, y)))
    for label, function, operands in programs:
        print(label, flush=True)
        check_function(function, operands)
    return len(programs)
