"""Registers results, and the records inside them, for serialisation by `jax.export`.

An exported function holds each record's serialised name, which is given explicitly so that the
class can be renamed. The fields of a named tuple are part of the format too.
"""

import json
from collections.abc import Callable
from typing import Any

import jax


def exported_as[C: type](serialized_name: str) -> Callable[[C], C]:
    """Register a named tuple or a pytree dataclass under a name that must never change."""

    def register(cls: Any) -> Any:
        if hasattr(cls, "_fields"):
            return jax.export.register_namedtuple_serialization(
                cls, serialized_name=serialized_name
            )
        return jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=serialized_name,
            serialize_auxdata=lambda static_data: json.dumps(static_data, default=vars).encode(),
            deserialize_auxdata=lambda text: _decode_static(cls, json.loads(text)),
        )

    return register


def _decode_static(cls: Any, value: Any) -> Any:
    """Rebuild from JSON a tuple of static fields, or an instance of the fully static `cls`."""
    if isinstance(value, dict):
        return cls(**{name: _decode_static(cls, field) for name, field in value.items()})
    return tuple(_decode_static(cls, item) for item in value) if isinstance(value, list) else value
