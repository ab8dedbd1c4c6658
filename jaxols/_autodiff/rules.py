"""Custom derivatives for a precomputed value: from a formula, or from equations that it solves."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays import standard_promotion
from .._execution.sharding import get_varying_axes, to_varying
from .._model.solution import Inverse

LinearMap = Callable[[Array], Array]


@jax.custom_jvp
def attach_tangents(value: Any, formula: Any) -> Any:
    """Return `value`, with the derivatives of `formula`, a less accurate computation of it."""
    return value


@attach_tangents.defjvp
def _attach_tangents_jvp(primals: tuple, tangents: tuple) -> tuple:
    return attach_tangents(*primals), tangents[1]


def define_derivative(value: Callable[..., Any], rule: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that computes `value(*args)`, and has the derivatives of `rule(*args)`.

    `rule` must return the same values. It is traced only when a derivative is requested.
    """

    def match_varying_axes(compute: Callable[..., Any]) -> Callable[..., Any]:
        """Make results vary like `args`, so that `value` and `rule` agree in `shard_map` type."""
        return lambda *args: to_varying(compute(*args), get_varying_axes(args))

    function, rule = jax.custom_jvp(match_varying_axes(value)), match_varying_axes(rule)

    @functools.partial(function.defjvp, symbolic_zeros=True)
    @standard_promotion()
    def compute_jvp(primals: tuple, tangents: tuple) -> tuple:
        leaves, structure = jax.tree.flatten(primals)
        nonzero_tangents = {
            i: tangent
            for i, tangent in enumerate(jax.tree.leaves(tangents))
            if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
        }

        def apply_rule(perturbed_leaves: dict[int, Array]) -> Any:
            merged = [perturbed_leaves.get(i, a) for i, a in enumerate(leaves)]
            return rule(*jax.tree.unflatten(structure, merged))

        return jax.jvp(apply_rule, ({i: leaves[i] for i in nonzero_tangents},), (nonzero_tangents,))

    return function


def differentiate_root(equations: LinearMap, primal: Array, invert: LinearMap) -> Array:
    """Return `primal`, differentiated as the root of `equations`, whose Jacobian is Hermitian."""

    def solve_tangent(jacobian: LinearMap, rhs: Array) -> Array:
        return lax.custom_linear_solve(
            jacobian,
            rhs,
            solve=lambda _, v: invert(v),
            transpose_solve=lambda _, v: invert(v.conj()).conj(),
        )

    return lax.custom_root(equations, primal, lambda _, x: x, solve_tangent)


def differentiate_root_pair(
    equations: Callable[[Array, Array], tuple[Array, Array]],
    primal: tuple[Array, Array],
    invert: Callable[[tuple[Array, Array]], tuple[Array, Array]],
) -> tuple[Array, Array]:
    """Apply `differentiate_root` to two equations in two unknowns of the same shape."""
    # Stack the unknowns, since JAX 0.11 cannot transpose a solve if part of its input is constant.
    stacked = differentiate_root(
        lambda stacked: jnp.stack(equations(stacked[0], stacked[1])),
        jnp.stack(primal),
        lambda stacked: jnp.stack(invert((stacked[0], stacked[1]))),
    )
    return stacked[0], stacked[1]


def build_saddle_inverse(inverse: Inverse, gram: LinearMap, metric: LinearMap) -> Callable:
    """Return the map from `(f, c)` to the solution `(x, u)` of `H x + G u = f` and `G x = c`."""

    def solve_saddle(rhs: tuple[Array, Array]) -> tuple[Array, Array]:
        f, c = rhs
        x = inverse.solve(gram, c)
        x += inverse.solve_in_null_space(gram, f - metric(x))
        return x, inverse.solve(gram, f - metric(x))

    return solve_saddle
