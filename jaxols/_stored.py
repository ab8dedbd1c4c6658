"""The stored format of results, and every migration from an older one.

A pickle names public classes only. Its state is `{"format": FORMAT, "fields": ...}`, in which
private records are dictionaries and arrays are NumPy arrays, so private classes can be moved or
renamed. To change the fields of a result, increment `FORMAT` and add a step to `_MIGRATIONS`.

Format 1 had no such envelope: it was the instance's `__dict__`, and named private classes.
"""

import collections
import dataclasses
import functools
import linecache
import pkgutil
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

Fields = dict[str, Any]

FORMAT = 3


def publish_as[C: type](module: str) -> Callable[[C], C]:
    """Set a class's `__module__` to the public `module`, which its pickles then refer to."""

    def decorate(cls: Any) -> Any:
        # `inspect.getsource` reads the file of `__module__` through `linecache`, so the class's
        # own file is appended to that entry. An entry with no modification time is never reloaded.
        public_file, source_file = (
            sys.modules[name].__file__ or "" for name in (module, cls.__module__)
        )
        public_lines, first_line = linecache.getlines(public_file), cls.__firstlineno__
        lines = public_lines + linecache.getlines(source_file)
        linecache.cache[public_file] = 0, None, lines, public_file
        cls.__module__, cls.__firstlineno__ = module, len(public_lines) + first_line
        return cls

    return decorate


def stored_as[C: type](module: str) -> Callable[[C], C]:
    """Pickle a class as a member of this public `module`, with the format's version.

    An attribute that holds a private record needs an annotation on the class, to be rebuilt.
    """

    def decorate(cls: Any) -> Any:
        cls.__getstate__, cls.__setstate__ = _get_state, _set_state
        if issubclass(cls, tuple):
            cls.__getnewargs__ = lambda self: tuple(map(_encode_value, self))
        return publish_as(module)(cls)

    return decorate


def _get_state(self: Any) -> dict[str, Any]:
    fields = getattr(self, "__dict__", {})
    return {
        "format": FORMAT,
        "fields": {name: _encode_value(value) for name, value in fields.items()},
    }


def _set_state(self: Any, state: dict[str, Any]) -> None:
    if "format" not in state:
        state = {
            "format": 1,
            "fields": {name: _encode_value(value) for name, value in state.items()},
        }
    if state["format"] > FORMAT:
        raise ValueError(
            f"This {type(self).__name__} was stored in format {state['format']}, but this jaxols "
            f"reads formats up to {FORMAT}. Upgrade jaxols."
        )
    fields = dict(state["fields"])
    for version in range(state["format"], FORMAT):
        for cls in type(self).__mro__:
            fields = _MIGRATIONS.get((cls.__name__, version), dict)(fields)
    annotations = {k: v for cls in type(self).__mro__ for k, v in _get_annotations(cls).items()}
    for name, value in fields.items():
        object.__setattr__(self, name, _decode_value(annotations.get(name), value))


def _get_annotations(cls: type) -> dict[str, Any]:
    is_jaxols_class = cls.__module__.partition(".")[0] == "jaxols"
    return getattr(cls, "__annotations__", {}) if is_jaxols_class else {}


def _is_record(cls: Any) -> bool:
    """Return whether `cls` is a private named tuple or dataclass of jaxols."""
    module = cls.__module__ if isinstance(cls, type) else ""
    private = module.startswith("jaxols.") and "._" in module
    return private and (hasattr(cls, "_fields") or dataclasses.is_dataclass(cls))


def _encode_value(value: Any) -> Any:
    """Convert `value` for pickling: JAX arrays to NumPy arrays, and records to dictionaries.

    An object with a `stored_value` is replaced by it.
    """
    if hasattr(type(value), "stored_value"):
        return value.stored_value
    if isinstance(value, jax.Array):
        if isinstance(value, jax.core.Tracer):
            return value
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            implementation = str(jax.random.key_impl(value))
            return {"key_data": np.asarray(jax.random.key_data(value)), "impl": implementation}
        return np.asarray(value)
    if _is_record(type(value)):
        fields = value._asdict() if hasattr(value, "_fields") else vars(value)
        return {name: _encode_value(field) for name, field in fields.items()}
    return [*map(_encode_value, value)] if type(value) is list else value


def _decode_value(kind: Any, value: Any) -> Any:
    """Convert a stored `value` back to the type that the annotation `kind` describes."""
    candidate_types = (kind, *typing.get_args(kind))
    if type(value) is list and typing.get_origin(kind) is list:
        return [_decode_value(candidate_types[1], item) for item in value]
    if isinstance(value, dict):
        if jax.Array in candidate_types and "key_data" in value:
            return jax.random.wrap_key_data(value["key_data"], impl=value["impl"])
        for record in filter(_is_record, candidate_types):
            if value.keys() <= (annotations := record.__annotations__).keys():
                return record(
                    **{name: _decode_value(annotations[name], a) for name, a in value.items()}
                )
    if jax.Array not in candidate_types or not isinstance(value, np.ndarray):
        return value
    # With x64 off, JAX would truncate float64 to float32, so such an array stays in NumPy.
    is_dtype_supported = jax.dtypes.canonicalize_dtype(value.dtype) == value.dtype
    return jax.device_put(value) if is_dtype_supported else value


def _add_estimator_names(fields: Fields) -> Fields:
    labels = fields.get("feature_names_in_")
    return fields if labels is None else {"_names": {"X": tuple(labels)}, **fields}


def _convert_squares_to_data(fields: Fields) -> Fields:
    """Convert format 1's callable `_squares` to data.

    The callable is either a `partial` of the summary and the intercept flag, or an array's `copy`.
    """
    squares = fields.get("_squares")
    if isinstance(squares, functools.partial):
        return fields | {"_squares": np.empty(0), "_centred": squares.args[1]}
    return fields | {"_squares": squares()} if callable(squares) else fields


def _drop_influential_count(fields: Fields) -> Fields:
    """Drop format 1's unused count of influential rows, which selected the sandwich's precision."""
    del fields["_sandwich"]["meat"]["influential"]
    return fields


def _replace_formulaic_specs(fields: Fields) -> Fields:
    """Replace format 2's formulaic `ModelSpecs` with the plain data that a design needs."""

    def convert(spec: Any) -> Fields:
        states = spec.encoder_state.items()
        return {
            "terms": [[(f.expr, f.eval_method.value) for f in term.factors] for term in spec.terms],
            "columns": list(spec.column_names),
            "is_category": {name: kind.value == "categorical" for name, (kind, _) in states},
            "levels": {name: a["categories"] for name, (_, a) in states if "categories" in a},
        }

    design = dict(fields["_design"])
    specs = design.pop("specs")
    memory = specs.lhs.transform_state | specs.rhs.transform_state
    design |= {"lhs": convert(specs.lhs), "rhs": convert(specs.rhs), "memory": memory}
    return fields | {"_design": design}


# Maps (class name, format) to the migration to the next format. A field with a default needs none.
_MIGRATIONS: dict[tuple[str, int], Callable[[Fields], Fields]] = {
    ("FrameInference", 2): _replace_formulaic_specs,
    ("Inference", 1): _drop_influential_count,
    ("LinearModel", 1): _add_estimator_names,
    ("LinearRegression", 1): _convert_squares_to_data,
}


def _make_record(fields: str) -> type:
    """Return a substitute for a private named tuple of format 1."""
    return collections.namedtuple("Record", fields)  # type: ignore[misc]


def _rebuild_moments(*fields: Any) -> Any:
    """Rebuild a `Moments` from the constructor arguments that format 1 stores."""
    moments = object.__new__(pkgutil.resolve_name("jaxols:Moments"))
    _set_state(
        moments, dict(zip(("_packed", "_rounding", "columns", "targets"), fields, strict=True))
    )
    return moments


# Maps each module and name in a format 1 pickle to its public name, or to a substitute.
_MOVED: dict[str, dict[str, Any]] = {
    **{f"jaxols.{package}": {} for package in ("_iterative", "_scale", "_statistics")},
    "jaxols.frame._result": {
        "FrameInference": "jaxols.frame:FrameInference",
        "_DoubleFit": "jaxols.frame:FrameFit",
    },
    "jaxols.sklearn._estimators": {
        "LinearRegression": "jaxols.sklearn:LinearRegression",
        "Ridge": "jaxols.sklearn:Ridge",
        "_squares_from": _make_record("moments intercept"),
    },
    "jaxols._result": {"Fit": "jaxols:Fit"},
    "jaxols._status": {"Status": "jaxols:Status"},
    "jaxols._iterative.path": {"DescentPath": "jaxols:DescentPath"},
    "jaxols._moments": {"Summary": _make_record("weight shift_x shift_y rest_x rest_y xx xy yy")},
    "jaxols._scale.moments": {"Moments": _rebuild_moments},
    "jaxols._scale.packed": {"Packed": _make_record("words sizes rows")},
    "jaxols._scale.rounding": {"Rounding": _make_record("mean variance")},
    "jaxols._scale.solve": {"Units": _make_record("x y")},
    "jaxols._statistics.covariance": {
        "Meat": _make_record("matrix dof clusters influential saturated")
    },
    "jaxols._statistics.inference": {"Inference": "jaxols:Inference"},
    "jaxols._statistics.path": {"RidgePath": "jaxols:RidgePath"},
    "jaxols._statistics.sandwich": {
        "Sandwich": _make_record("shift basis origin null effects sigma inflation meat")
    },
    "jaxols._statistics.spectrum": {
        "Spectrum": _make_record(
            "values effects directions mix coupling rank shift mean shift_y mean_y"
        )
    },
    "jaxols._statistics.wald": {"WaldTest": "jaxols:WaldTest"},
    "jaxols._statistics.summary": {
        "Summary": "jaxols:Report",
        "_Table": _make_record("title facts rows"),
    },
}


def _resolve_moved(module: str, name: str) -> Any:
    if name not in _MOVED[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    target = _MOVED[module][name]
    return pkgutil.resolve_name(target) if isinstance(target, str) else target


# `pickle` imports a module by its name, and offers no other hook.
for _name in _MOVED:
    sys.modules[_name] = types.ModuleType(_name)
    vars(sys.modules[_name]).update(
        __getattr__=functools.partial(_resolve_moved, _name), __path__=[]
    )
