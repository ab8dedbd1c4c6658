"""Runs library code on sharded arrays, for automatic, explicit and manual mesh axes."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def _count_devices(mesh: Any, *axis_types: AxisType) -> int:
    axes = zip(mesh.axis_sizes, mesh.axis_types, strict=True)
    return math.prod(size for size, axis_type in axes if axis_type in axis_types)


def get_varying_axes(tree: Any) -> set:
    """Return the axes of an enclosing `shard_map` along which any leaf of `tree` varies."""
    return set().union(*(jax.typeof(a).manual_axis_type.varying for a in jax.tree.leaves(tree)))


def to_varying[T](tree: T, axes: set) -> T:
    """Return `tree` with the same values, typed as varying along `axes`."""

    def cast(a: Any) -> Any:
        missing = sorted(axes - get_varying_axes(a), key=str)
        return lax.pcast(a, tuple(missing), to="varying") if missing else a

    return jax.tree.map(cast, tree) if axes else tree


def run_on_mesh[T](function: Callable[..., T], *args: Any) -> T:
    """Call `function(devices, *args)`, where `args` may be sharded over `devices` devices.

    Explicit mesh axes become automatic for the call, and the results are replicated.
    """
    # Casting here sums a replicated argument's gradient once, outside any loop or branch.
    axes = get_varying_axes(args)
    return to_varying(_run_with_auto_axes(function, *to_varying(args, axes)), axes)


def _run_with_auto_axes[T](function: Callable[..., T], *args: Any) -> T:
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args)]
    mesh = max(meshes, key=lambda mesh: len(mesh.axis_names))
    devices = _count_devices(mesh, AxisType.Auto, AxisType.Explicit)
    if AxisType.Explicit not in mesh.axis_types:
        return function(devices, *args)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(
            lambda *args: function(devices, *args),
            out_sharding=NamedSharding(mesh, PartitionSpec()),
        )(*args)


def count_target_shards(y: Any) -> int:
    """Return the most shards of the columns of `y`, assuming automatic axes shard them."""
    if y.ndim < 2 or y.size == 0:
        return 1
    sharding = jax.typeof(y).sharding
    explicit_shard_count = y.shape[1] // sharding.shard_shape(y.shape)[1]
    return math.gcd(y.shape[1], explicit_shard_count * _count_devices(sharding.mesh, AxisType.Auto))


def reduce_across_axis[T](combine: Callable[[T, T], T], tree: T, axis_name: Hashable) -> T:
    """Reduce `tree` pairwise along `axis_name` with `combine`, whose identity must be zero."""
    size, index = lax.axis_size(axis_name), lax.axis_index(axis_name)

    def mask_tree(flag: Any, tree: T) -> T:
        return jax.tree.map(lambda a: jnp.where(flag, a, jnp.zeros_like(a)), tree)

    for distance in (2**i for i in range((size - 1).bit_length())):
        received = lax.ppermute(tree, axis_name, [(i, (i - distance) % size) for i in range(size)])
        tree = combine(tree, mask_tree(index + distance < size, received))
    # Index 0 holds the total. A `psum` with zeros is exact, and types the result as replicated.
    return lax.psum(mask_tree(index == 0, tree), axis_name)
