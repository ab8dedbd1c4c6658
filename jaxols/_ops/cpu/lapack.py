"""Kernels that call SciPy's LAPACK, which is over twice as fast as jaxlib's on large matrices.

LAPACK has its own threads, so the elements of a batch run one after another.
"""

from typing import Any

import jax.numpy as jnp
import llvmlite.binding
from jax import Array
from numba import types
from numba.extending import get_cython_function_address

from .launch import InPlace, Output, Scratch, Stage, launch
from .memory import allocate_on_stack, as_integer_pointer, get_address
from .task import Task
from .widen import DTYPES, FLOAT64

_LOWER, _WITH_VECTORS = b"LV"


def _link_routine(name: str, argument_count: int) -> Any:
    """Return the LAPACK routine `name`. Each of its arguments is an address."""
    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    llvmlite.binding.add_symbol(f"jaxols_{name}", address)
    return types.ExternalFunction(f"jaxols_{name}", types.void(*[types.int64] * argument_count))


_sposv, _dposv = _link_routine("sposv", 8), _link_routine("dposv", 8)
_dsyevd = _link_routine("dsyevd", 11)


def cholesky_solution(task: Task) -> None:
    # On a little-endian CPU, a 64-bit word also serves as a character or a 32-bit integer.
    triangle = allocate_on_stack()
    words, n, k, info = as_integer_pointer(triangle), triangle + 8, triangle + 16, triangle + 24
    words[0], words[1], words[2] = _LOWER, task.n, task.k
    if task.X_dtype == FLOAT64:
        _dposv(triangle, n, k, task.X, n, task.y, n, info)
    else:
        _sposv(triangle, n, k, task.X, n, task.y, n, info)
    task.output_norms[0] = words[3]


def solve_positive_definite(matrix: Array, y: Array, **_: Any) -> dict[str, Array]:
    (n, k), dtype = y.shape, DTYPES.index(matrix.dtype)
    fields = dict(n=n, k=k, column_count=n, X_dtype=dtype, output_norms=Output(()))
    operands = dict(X=InPlace(matrix), y=InPlace(y.T.astype(matrix.dtype)))
    outputs = launch(cholesky_solution, Stage(fields | operands))
    return {"z": jnp.where(outputs["output_norms"] == 0, outputs["y"].T, jnp.nan)}


def eigenpairs(task: Task) -> None:
    job = allocate_on_stack()
    words, triangle, n, info = as_integer_pointer(job), job + 8, job + 16, job + 40
    words[0], words[1], words[2] = _WITH_VECTORS, _LOWER, task.n
    words[3], words[4] = task.gram_size, task.pending_count
    values = get_address(task.output_columns)
    work, indices = get_address(task.gram), get_address(task.pending)
    _dsyevd(job, triangle, n, task.X, n, values, work, job + 24, indices, job + 32, info)
    task.output_norms[0] = words[5]


def decompose_symmetric(matrix: Array, **_: Any) -> tuple[Array, Array]:
    n = len(matrix)
    work_size, index_count = 1 + 6 * n + 2 * n * n, 3 + 5 * n  # As `dsyevd` requires.
    fields: dict[str, Any] = dict(n=n, column_count=n, X=InPlace(matrix))
    fields |= dict(gram=Scratch(work_size), gram_size=work_size)
    fields |= dict(pending=Scratch(index_count), pending_count=index_count)
    fields |= dict(output_columns=Output((n,)), output_norms=Output(()))
    rows, values, info = launch(eigenpairs, Stage(fields)).values()
    return jnp.where(info == 0, values, jnp.nan), rows
