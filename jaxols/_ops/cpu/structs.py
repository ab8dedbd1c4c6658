"""C structs for Numba: a class with annotated fields becomes a typed pointer to such a struct."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
)

type Pointer = Any  # To float64.
type Float32Pointer = Any
type IntegerPointer = Any  # To int64.
type Int32 = int

# The Numba type of each annotation that a struct's field or a routine's parameter may have.
NUMBA_TYPES: dict[Any, Any] = {
    None: types.void,
    bool: types.int64,  # Numba does not convert a boolean that an external function returns.
    int: types.int64,
    float: types.float64,
    Int32: types.int32,
    Pointer: types.CPointer(types.float64),
    Float32Pointer: types.CPointer(types.float32),
    IntegerPointer: types.CPointer(types.int64),
}


class StructType(types.Type):
    """`fields` maps each name to its Numba type and its offset in bytes."""

    def __init__(self, name: str, fields: dict[str, tuple[types.Type, int]], size: int) -> None:
        self.fields, self.size = fields, size
        super().__init__(f"jaxols.{name}")


register_model(StructType)(models.OpaqueModel)


def define_struct[C: type](cls: C) -> C:
    """Lay out the fields of `cls` as a 64-bit C compiler does."""
    fields, offset = {}, 0
    for name, annotation in cls.__annotations__.items():
        size = 4 if annotation is Int32 else 8
        offset += -offset % size
        fields[name] = NUMBA_TYPES[annotation], offset
        offset += size
    NUMBA_TYPES[cls] = StructType(cls.__name__, fields, offset + -offset % 8)
    return cls


def get_offset(cls: type, name: str) -> int:
    return NUMBA_TYPES[cls].fields[name][1]


def get_size(cls: type) -> int:
    return NUMBA_TYPES[cls].size


@infer_getattr
class _FieldTyping(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:  # type: ignore[override]
        return struct.fields[name][0] if name in struct.fields else None


def disable_unrolling(builder: Any) -> None:
    """Most loops here run a few times. Unrolled, they are slower, and take longer to compile."""
    builder.function.attributes.add("optsize")


def _get_field_pointer(context: Any, builder: Any, struct: Any, value: Any, name: str) -> Any:
    disable_unrolling(builder)
    field_type, offset = struct.fields[name]
    address = builder.gep(value, [ir.IntType(64)(offset)])
    return builder.bitcast(address, context.get_value_type(field_type).as_pointer())


@lower_getattr_generic(StructType)
def _load_field(context: Any, builder: Any, struct: StructType, value: Any, name: str) -> Any:
    return builder.load(_get_field_pointer(context, builder, struct, value, name))


@lower_setattr_generic(StructType)
def _store_field(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    struct, value_type = signature.args
    value = context.cast(builder, args[1], value_type, struct.fields[name][0])
    builder.store(value, _get_field_pointer(context, builder, struct, args[0], name))
