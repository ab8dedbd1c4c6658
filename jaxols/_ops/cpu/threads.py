"""A parallel loop on XLA's thread pool.

The caller takes items too, and waits only for items that a running thread has started. So the loop
ends even if every other thread of the pool is busy.
"""

import os

from numba import types

from .compiler import compile_routine
from .memory import (
    allocate_on_stack,
    call_ternary,
    call_unary,
    calloc,
    define_cast,
    fetch_add,
    free,
    get_address,
)
from .structs import define_struct, get_offset, get_size
from .xla_ffi import CallFrame, ThreadPoolScheduleArgs, as_schedule_args

# Work of fewer CPU cycles than this ends before another thread has woken up.
MIN_PARALLEL_CYCLES = 100_000

_yield_thread = types.ExternalFunction(
    "SwitchToThread" if os.name == "nt" else "sched_yield", types.int32()
)


@define_struct
class Loop:
    function: int
    context: int
    item_count: int
    next_item: int
    finished_count: int
    next_worker: int
    reference_count: int  # A thread may start after the loop has ended, so the last one frees it.


_as_loop = define_cast(Loop)
_LOOP_SIZE, _SCHEDULE_SIZE = get_size(Loop), get_size(ThreadPoolScheduleArgs)
_NEXT_ITEM, _FINISHED, _NEXT_WORKER, _REFERENCES = (
    get_offset(Loop, name)
    for name in ("next_item", "finished_count", "next_worker", "reference_count")
)


@compile_routine
def run_worker(address: int) -> None:
    """Run items of the `Loop` at `address` until none is left, and release one reference."""
    loop, worker = _as_loop(address), fetch_add(address + _NEXT_WORKER, 1)
    item = fetch_add(address + _NEXT_ITEM, 1)
    while item < loop.item_count:
        call_ternary(loop.function, loop.context, item, worker)
        fetch_add(address + _FINISHED, 1)
        item = fetch_add(address + _NEXT_ITEM, 1)
    if fetch_add(address + _REFERENCES, -1) == 1:
        free(address)


@compile_routine
def run_in_parallel(
    frame: CallFrame, thread_count: int, function: int, context: int, item_count: int
) -> None:
    """Call `function(context, item, worker)` for each item, with `worker < thread_count`."""
    worker_count = min(thread_count, item_count)
    address = calloc(1, _LOOP_SIZE) if worker_count > 1 else 0
    if address == 0:
        for item in range(item_count):
            call_ternary(function, context, item, 0)
        return
    loop = _as_loop(address)
    loop.function, loop.context, loop.item_count = function, context, item_count
    loop.reference_count = worker_count + 1
    args = as_schedule_args(allocate_on_stack())
    args.struct_size, args.ctx = _SCHEDULE_SIZE, frame.ctx
    args.task, args.data = get_address(run_worker), address
    for _ in range(worker_count - 1):
        call_unary(frame.api.ThreadPool_Schedule, get_address(args))
    run_worker(address)
    while fetch_add(address + _FINISHED, 0) < item_count:
        _yield_thread()
    run_worker(address)  # No item is left, so this only releases the caller's last reference.
