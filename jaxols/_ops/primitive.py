"""Defines a JAX primitive from a reference implementation and one for each platform.

All are written for one problem. The batching rule only records each `vmap`, and the lowering
replays them on the implementation that it picks. So only that one is ever traced, and always with
float64 available.
"""

import functools
import inspect
import math
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from .._arrays import double_precision
from .._execution import tuning
from .._execution.batches import SYMBOLIC_SIZE_MESSAGE
from .._execution.sharding import get_varying_axes, to_varying
from .ffi_version import is_ffi_compatible
from .gpu import support
from .records import TARGET_NAMES


class Batching(NamedTuple):
    """What a platform's implementation is told of the enclosing calls of `vmap`."""

    is_mapped: dict[str, Any]  # By operand, a pytree of flags: whether any `vmap` maps the array.
    is_transposed: bool  # Whether a batch of `y` became its targets, which are then contiguous.


class _Axis(NamedTuple):
    size: int
    is_mapped: tuple[bool, ...]  # For each operand array.


class _Call(NamedTuple):
    """The static part of a call. An array has a leading axis for each of `axes` that maps it."""

    operands: Any  # The structure of a dictionary of pytrees.
    options: tuple[tuple[str, Any], ...]
    axes: tuple[_Axis, ...] = ()  # From the outermost.
    is_transposed: bool = False


class Operation:
    """A primitive that is called as `operation(*operands, **options)`. It has no derivative.

    Args:
        reference: Takes pytrees of arrays by position, and static options by keyword.
        describe: Takes the same, with `ShapeDtypeStruct`s, and returns those of the results.
        cpu: Takes the same and `batching`. A name, `module:function`, is imported on first use.
        prefers_cpu: Takes what `describe` does, and may decline `cpu`.
        merges_targets: Whether a `vmap` over nothing but `TARGET_NAMES` becomes more targets, so
            that the work on a shared `X` is done once.
        cuda: Like `cpu`, for a GPU with the `jaxols[cuda]` extra.
        prefers_cuda: Like `prefers_cpu`.
    """

    def __init__(
        self,
        name: str,
        reference: Callable,
        describe: Callable,
        cpu: Callable | str,
        prefers_cpu: Callable[..., bool] = lambda **_: True,
        merges_targets: bool = False,
        cuda: Callable | str | None = None,
        prefers_cuda: Callable[..., bool] = lambda **_: False,
    ) -> None:
        self.reference, self.describe, self.cpu = reference, describe, cpu
        self.prefers_cpu, self.merges_targets = prefers_cpu, merges_targets
        self.cuda, self.prefers_cuda = cuda, prefers_cuda
        self._names = [*inspect.signature(reference).parameters]
        self.primitive = primitive = Primitive(f"jaxols_{name}")
        primitive.multiple_results = True
        compiled = jax.jit(primitive.bind, static_argnames="call")
        primitive.def_impl(double_precision()(jax.disable_jit(False)(compiled)))
        primitive.def_abstract_eval(self._evaluate_abstractly)
        batching.primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, functools.partial(self._lower, None))
        for platform in "cpu", "cuda":
            rule = functools.partial(self._lower_for_platform, platform)
            mlir.register_lowering(primitive, rule, platform=platform)

    def __call__(self, *operands: Any, **options: Any) -> Any:
        arrays, structure = jax.tree.flatten(dict(zip(self._names, operands, strict=False)))
        arrays = [*map(jnp.asarray, arrays)]
        call = _Call(structure, tuple(options.items()))
        results = self.primitive.bind(*to_varying(arrays, get_varying_axes(arrays)), call=call)
        return jax.tree.unflatten(jax.tree.structure(self._describe_results(arrays, call)), results)

    def _describe_arguments(self, arrays: Any, call: _Call) -> dict[str, Any]:
        """The options, and the shapes of one element's operands."""
        shapes = [
            jax.ShapeDtypeStruct(a.shape[sum(axis.is_mapped[i] for axis in call.axes) :], a.dtype)
            for i, a in enumerate(arrays)
        ]
        return call.operands.unflatten(shapes) | dict(call.options)

    def _describe_results(self, arrays: Any, call: _Call) -> Any:
        return self.describe(**self._describe_arguments(arrays, call))

    def _evaluate_abstractly(self, *avals: Any, call: _Call) -> list[Any]:
        like, batch = avals[0], tuple(axis.size for axis in call.axes)
        sharding = like.sharding.update(spec=PartitionSpec())
        return [
            like.update(shape=batch + a.shape, dtype=a.dtype, weak_type=False, sharding=sharding)
            for a in jax.tree.leaves(self._describe_results(avals, call))
        ]

    @double_precision()
    def _batch(self, arrays: Any, dims: Any, *, call: _Call) -> tuple[Any, list[int | None]]:
        is_mapped = tuple(dim is not None for dim in dims)
        size = next(a.shape[dim] for a, dim in zip(arrays, dims, strict=True) if dim is not None)
        if jax.export.is_symbolic_dim(size):
            raise TypeError(SYMBOLIC_SIZE_MESSAGE.format(f"The batch has the symbolic size {size}"))
        per_target = _flag_targets(call.operands.unflatten(arrays))
        # On several devices the batch may be a sharding of the targets, which must stay apart.
        may_merge = self.merges_targets and size and dict(call.options).get("devices", 1) == 1
        if may_merge and all(map(bool.__le__, is_mapped, per_target, strict=True)):
            return self._batch_as_targets(arrays, dims, per_target, size, call)
        arrays = [
            a if dim is None else jnp.moveaxis(a, dim, 0)
            for a, dim in zip(arrays, dims, strict=True)
        ]
        call = call._replace(axes=(_Axis(size, is_mapped), *call.axes))
        results = self.primitive.bind(*arrays, call=call)
        return results, [0] * len(results)

    def _batch_as_targets(
        self, arrays: Any, dims: Any, per_target: list[bool], size: int, call: _Call
    ) -> tuple[Any, list[int | None]]:
        def merge(a: Array, dim: int | None, has_targets: bool) -> Array:
            if not has_targets:
                return a
            a = jnp.moveaxis(batching.bdim_at_front(a, dim, size), 0, -2)
            return a.reshape(*a.shape[:-2], size * a.shape[-1])

        arrays = [*map(merge, arrays, dims, per_target, strict=True)]
        results = self.primitive.bind(*arrays, call=call._replace(is_transposed=True))
        flags = _flag_targets(self._describe_results(arrays, call))
        result_dims = [a.ndim - 1 if flag else None for a, flag in zip(results, flags, strict=True)]
        return [
            a.reshape(*a.shape[:-1], size, a.shape[-1] // size) if flag else a
            for a, flag in zip(results, flags, strict=True)
        ], result_dims

    def select_implementation(self, platform: str, avals: Any, call: _Call) -> Any:
        """Return `cpu` or `cuda`, or None for the reference."""
        arguments = self._describe_arguments(avals, call)
        if platform == "cuda":
            is_usable = all(a.size for a in avals) and self.prefers_cuda(**arguments)
            return self.cuda if is_usable and support.are_kernels_available() else None
        is_usable = (
            tuning.CPU.uses_kernels and is_ffi_compatible() and self.prefers_cpu(**arguments)
        )
        return self.cpu if is_usable else None

    def _lower_for_platform(self, platform: str, context: Any, *values: Any, call: _Call) -> Any:
        is_real = not any(jnp.issubdtype(a.dtype, jnp.complexfloating) for a in context.avals_in)
        with tuning.lowering_for(get_target_kind(context, platform)):
            is_allowed = is_real and _allows_kernels(context)
            function = is_allowed and self.select_implementation(platform, context.avals_in, call)
            if function:
                flags = [any(axis.is_mapped[i] for axis in call.axes) for i in range(len(values))]
                function = pkgutil.resolve_name(function) if isinstance(function, str) else function
                layout = Batching(call.operands.unflatten(flags), call.is_transposed)
                function = functools.partial(function, batching=layout)
            return self._lower(function or None, context, *values, call=call)

    def _lower(self, function: Callable | None, context: Any, *values: Any, call: _Call) -> Any:
        """Lower `function`, or by default the reference, under the recorded calls of `vmap`."""

        def run(*arrays: Array) -> list[Array]:
            operands = call.operands.unflatten(arrays)
            results = (function or self.reference)(**operands, **dict(call.options))
            return [
                jnp.asarray(a).astype(aval.dtype)
                for a, aval in zip(jax.tree.leaves(results), context.avals_out, strict=True)
            ]

        for axis in reversed(call.axes):
            run = jax.vmap(run, [0 if is_mapped else None for is_mapped in axis.is_mapped])
        # Only the trace: the types of the module's own arguments also depend on x64.
        return mlir.lower_fun(double_precision()(run))(context, *values)


def _flag_targets(tree: Any) -> list[bool]:
    """For each leaf, whether its last axis runs over the targets."""
    return [
        not TARGET_NAMES.isdisjoint(jax.tree_util.keystr(path, simple=True, separator=" ").split())
        for path, _ in jax.tree.leaves_with_path(tree)
    ]


def get_target_kind(context: Any, platform: str) -> str:
    """The kind of device that a program is lowered for, or "" if only its `platform` is known."""
    if device := context.avals_in[0].sharding.mesh.abstract_device:
        return device.device_kind
    backend = context.module_context.backend
    is_target = backend is not None and (backend.platform == "cpu") == (platform == "cpu")
    return backend.devices()[0].device_kind if is_target else ""


def _allows_kernels(context: Any) -> bool:
    """An exported function must run without jaxols, and the partitioner would gather `X`."""
    module = context.module_context
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):  # Inside `shard_map`.
        sizes = [size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes]
    else:
        sizes = [axes.num_devices]
    return math.prod(sizes) == 1 and not module.lowering_parameters.for_export


def describe_float64(like: Any, *shape: int) -> jax.ShapeDtypeStruct:
    """An array in float64, or in complex128 if `like` is complex."""
    is_complex = jnp.issubdtype(like.dtype, jnp.complexfloating)
    return jax.ShapeDtypeStruct(shape, jnp.complex128 if is_complex else jnp.float64)


def describe_real(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float64)
