"""The XLA FFI handler: it runs a kernel on each element of a batch, as `launch.py` planned."""

import ctypes

import llvmlite.binding
from numba import types

from ..ffi_version import FFI_VERSION
from .compiler import compile_routine
from .memory import (
    allocate_on_stack,
    as_integer_pointer,
    as_pointer,
    call_unary,
    calloc,
    define_cast,
    free,
    get_address,
)
from .structs import define_struct, get_size
from .task import Task, as_task
from .threads import MIN_PARALLEL_CYCLES, run_in_parallel
from .xla_ffi import (
    METADATA_EXTENSION,
    RESOURCE_EXHAUSTED,
    CallFrame,
    ErrorCreateArgs,
    ThreadPoolNumThreadsArgs,
    as_buffer,
    as_error_args,
    as_thread_count_args,
)

ALIGNMENT = 64
_CHUNKS_PER_THREAD = 16
_MAJOR_VERSION, _MINOR_VERSION = FFI_VERSION

_MESSAGE = ctypes.create_string_buffer(
    b"jaxols could not allocate a kernel's scratch memory. Free memory, or fit fewer columns."
)
llvmlite.binding.add_symbol("jaxols_allocation_message", ctypes.addressof(_MESSAGE))
_allocation_message = types.ExternalFunction("jaxols_allocation_message", types.void())


@define_struct
class Plan:
    """The head of a call's first operand. Three int64 arrays follow it:

    1. The initial `Task`.
    2. For each further operand and each result: its word in the `Task`, and its bytes per element.
    3. For each scratch array: its word in the `Task`, and its offset in bytes from the `Task`.
    """

    element_cycles: int  # An estimate, which decides how many threads to use.
    piece_count: int  # The most threads that one element can use.
    group_size: int  # The most elements in one call of the kernel.
    task_bytes: int  # With its scratch arrays.
    worker_bytes: int
    scratch_count: int


@define_struct
class Batch:
    frame: CallFrame
    kernel: int
    plan: Plan
    rank: int
    element_count: int
    chunk_count: int
    tasks: int  # The address of the first worker's `Task`.
    worker_step: int


_as_plan, _as_batch = define_cast(Plan), define_cast(Batch)
_PLAN_SIZE, _TASK_SIZE = get_size(Plan), get_size(Task)
_ERROR_SIZE, _THREAD_COUNT_SIZE = get_size(ErrorCreateArgs), get_size(ThreadPoolNumThreadsArgs)


@compile_routine
def run_chunk(batch: Batch, chunk: int, worker: int) -> None:
    """Run the kernel on a range of elements. A batch axis of length one is shared by them all."""
    frame, plan, tasks = batch.frame, batch.plan, batch.tasks + worker * batch.worker_step
    buffers = as_integer_pointer(get_address(plan) + _PLAN_SIZE + _TASK_SIZE)
    shape, operand_count = as_buffer(frame.rets_rets[0]).dims, frame.args_size - 1
    group_count = -(-batch.element_count // plan.group_size)
    start = chunk * group_count // batch.chunk_count * plan.group_size
    end = min((chunk + 1) * group_count // batch.chunk_count * plan.group_size, batch.element_count)
    while start < end:
        count = min(plan.group_size, end - start)
        for i in range(operand_count + frame.rets_size):
            is_operand = i < operand_count
            buffer = as_buffer(
                frame.args_args[i + 1] if is_operand else frame.rets_rets[i - operand_count]
            )
            for element in range(count):
                address, step, index = buffer.data, buffers[2 * i + 1], start + element
                for axis in range(batch.rank - 1, 0, -1):
                    address += index % buffer.dims[axis] * step
                    step, index = step * buffer.dims[axis], index // shape[axis]
                if batch.rank > 0 and buffer.dims[0] > 1:
                    address += index * step
                as_integer_pointer(tasks + element * plan.task_bytes)[buffers[2 * i]] = address
        as_task(tasks).element_count = count
        call_unary(batch.kernel, tasks)
        start += count


@compile_routine
def handle_call(frame: CallFrame, kernel: int) -> int:
    """Run the routine at the address `kernel`. Return zero, or the address of an XLA error."""
    extension = frame.extension_start
    if get_address(extension) != 0 and extension.extension_base_type == METADATA_EXTENSION:
        extension.metadata.api_version_major_version = _MAJOR_VERSION
        extension.metadata.api_version_minor_version = _MINOR_VERSION
        extension.metadata.traits = 0
        return 0
    plan_buffer = as_buffer(frame.args_args[0])
    plan, batch = _as_plan(plan_buffer.data), _as_batch(allocate_on_stack())
    batch.frame, batch.kernel, batch.rank = frame, kernel, plan_buffer.rank - 1
    batch.plan = plan
    count = 1
    for axis in range(batch.rank):
        count *= as_buffer(frame.rets_rets[0]).dims[axis]
    if count == 0:
        return 0

    thread_count = as_integer_pointer(allocate_on_stack())
    thread_count[0] = 1
    if count * plan.element_cycles >= MIN_PARALLEL_CYCLES:
        query = as_thread_count_args(allocate_on_stack())
        query.struct_size, query.ctx = _THREAD_COUNT_SIZE, frame.ctx
        query.num_threads = get_address(thread_count)
        error = call_unary(frame.api.ThreadPool_NumThreads, get_address(query))
        if error != 0:
            return error
    # The threads either take elements or share each one. Both orders give the same bits.
    threads, group_count = max(thread_count[0], 1), -(-count // plan.group_size)
    outer, inner = min(group_count, threads), 1
    if count < 4 * threads and plan.piece_count >= outer:
        outer, inner = 1, threads
    batch.element_count, batch.chunk_count = count, min(group_count, _CHUNKS_PER_THREAD * outer)
    batch.worker_step = plan.group_size * plan.task_bytes + inner * plan.worker_bytes
    memory = calloc(outer, batch.worker_step + ALIGNMENT)
    if memory == 0:
        failure = as_error_args(allocate_on_stack())
        failure.struct_size, failure.errc = _ERROR_SIZE, RESOURCE_EXHAUSTED
        failure.message = get_address(_allocation_message)
        return call_unary(frame.api.Error_Create, get_address(failure))

    batch.tasks = memory + -memory % ALIGNMENT
    initial = as_integer_pointer(plan_buffer.data + _PLAN_SIZE)
    scratch_start = _TASK_SIZE // 8 + 2 * (frame.args_size - 1 + frame.rets_size)
    for index in range(outer * plan.group_size):
        tasks = batch.tasks + index // plan.group_size * batch.worker_step
        address = tasks + index % plan.group_size * plan.task_bytes
        words, task = as_integer_pointer(address), as_task(address)
        for i in range(_TASK_SIZE // 8):
            words[i] = initial[i]
        for i in range(scratch_start, scratch_start + 2 * plan.scratch_count, 2):
            words[initial[i]] = address + initial[i + 1]
        task.frame, task.thread_count, task.task_bytes = frame, inner, plan.task_bytes
        task.worker_scratch = as_pointer(tasks + plan.group_size * plan.task_bytes)
        task.worker_size = plan.worker_bytes // 8
    run_in_parallel(frame, outer, get_address(run_chunk), get_address(batch), batch.chunk_count)
    free(memory)
    return 0
