"""The structs of `xla/ffi/api/c_api.h` that the kernels use, with nested structs flattened.

Each lists its fields up to the last one in use. A test compares the offsets with jaxlib's header.
"""

from .memory import define_cast
from .structs import Int32, IntegerPointer, define_struct

METADATA_EXTENSION = 1
RESOURCE_EXHAUSTED = 8


@define_struct
class Api:
    struct_size: int
    extension_start: int
    api_version_struct_size: int
    api_version_extension_start: int
    api_version_major_version: Int32
    api_version_minor_version: Int32
    internal_api: int
    Error_Create: int
    Error_GetDetails: int
    Error_Destroy: int
    Handler_Register: int
    Stream_Get: int
    Type_Register: int
    InvokeContext_Get: int
    State_Set: int
    State_Get: int
    DeviceMemory_Allocate: int
    DeviceMemory_Free: int
    ThreadPool_Schedule: int
    ThreadPool_NumThreads: int


@define_struct
class Metadata:
    struct_size: int
    api_version_struct_size: int
    api_version_extension_start: int
    api_version_major_version: Int32
    api_version_minor_version: Int32
    traits: Int32


@define_struct
class MetadataExtension:
    extension_base_struct_size: int
    extension_base_type: Int32
    extension_base_next: int
    metadata: Metadata


@define_struct
class CallFrame:
    struct_size: int
    extension_start: MetadataExtension
    api: Api
    ctx: int
    stage: Int32
    args_struct_size: int
    args_extension_start: int
    args_size: int
    args_types: int
    args_args: IntegerPointer
    rets_struct_size: int
    rets_extension_start: int
    rets_size: int
    rets_types: int
    rets_rets: IntegerPointer


@define_struct
class Buffer:
    struct_size: int
    extension_start: int
    dtype: Int32
    data: int
    rank: int
    dims: IntegerPointer


@define_struct
class ErrorCreateArgs:
    struct_size: int
    extension_start: int
    message: int
    errc: Int32


@define_struct
class ThreadPoolScheduleArgs:
    struct_size: int
    extension_start: int
    ctx: int
    task: int
    data: int


@define_struct
class ThreadPoolNumThreadsArgs:
    struct_size: int
    extension_start: int
    ctx: int
    num_threads: int


as_buffer = define_cast(Buffer)
as_error_args = define_cast(ErrorCreateArgs)
as_schedule_args = define_cast(ThreadPoolScheduleArgs)
as_thread_count_args = define_cast(ThreadPoolNumThreadsArgs)
