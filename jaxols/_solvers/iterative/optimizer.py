"""An optax optimiser as an argument of `jit`, without importing optax.

Its `init` and `update` are static. Every call traces them to find their closure's values: a tracer,
such as a mapped learning rate, becomes a leaf, and any other value becomes part of the cache key.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._arrays import standard_promotion


@dataclasses.dataclass(frozen=True)
class _Functions:
    """An optimiser's functions. Equality needs identical functions and an equal `fingerprint`."""

    init: Callable
    update: Callable
    fingerprint: Any = None
    tracers: list = dataclasses.field(default_factory=list, compare=False)
    # A derivative may be traced after the `tracers` have expired, so the jaxprs are cached.
    jaxprs: dict = dataclasses.field(default_factory=dict, compare=False)

    @standard_promotion()
    def trace_closure(self) -> _Functions:
        def run_trial_step() -> Any:
            point = jnp.zeros((1, 1))
            return _apply_update(self, point, self.init(point), lambda point: (point * point).sum())

        try:
            jaxpr = jax.make_jaxpr(run_trial_step)()
        except TypeError, ValueError, IndexError:  # The optimiser requires another parameter shape.
            return _Functions(self.init, self.update, object())
        tracers = [a for a in jaxpr.consts if isinstance(a, jax.core.Tracer)]
        values = [_to_bytes(a) for a in jaxpr.consts if not isinstance(a, jax.core.Tracer)]
        return _Functions(self.init, self.update, (str(jaxpr), *values), tracers)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Optimizer:
    functions: _Functions
    leaves: Any = None  # Replacements for `functions.tracers`, set by `tree_unflatten`.

    @staticmethod
    def from_optax(optimizer: Any) -> Optimizer:
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(f"optimizer must be like optax.adam(0.01), but is {optimizer!r}.")
        return Optimizer(_Functions(optimizer.init, optimizer.update))

    def tree_flatten(self) -> tuple[Any, _Functions]:
        if self.leaves is not None:
            return self.leaves, self.functions
        functions = self.functions.trace_closure()
        return functions.tracers, functions

    @classmethod
    def tree_unflatten(cls, functions: _Functions, leaves: Any) -> Optimizer:
        return cls(functions, tuple(leaves))

    def init(self, point: Array) -> Any:
        return self._call(_init_state, point)

    def step(self, point: Array, state: Any, objective: jax.tree_util.Partial) -> tuple[Array, Any]:
        return self._call(_apply_update, point, state, objective)

    def _call(self, function: Callable, *args: Any) -> Any:
        """Return `function(functions, *args)`, with `leaves` substituted for the tracers."""
        functions, (arrays, structure) = self.functions, jax.tree.flatten(args)
        if not self.leaves:
            return function(functions, *args)
        key = function, structure, *map(jax.typeof, arrays)
        if key not in functions.jaxprs:
            trace = jax.make_jaxpr(lambda *args: function(functions, *args), return_shape=True)
            functions.jaxprs[key] = trace(*args)
        jaxpr, result = functions.jaxprs[key]
        replacements = dict(zip(map(id, functions.tracers), self.leaves, strict=True))
        consts = [replacements.get(id(a), a) for a in jaxpr.consts]
        outputs = jax.core.eval_jaxpr(jaxpr.jaxpr, consts, *arrays)
        return jax.tree.unflatten(jax.tree.structure(result), outputs)


def _init_state(functions: _Functions, point: Array) -> Any:
    return functions.init(point)


def _apply_update(functions: _Functions, point: Array, state: Any, objective: Callable) -> tuple:
    value, gradient = jax.value_and_grad(objective)(point)
    gradient = gradient.conj()
    # Line searches and Polyak's step also need the objective and its value.
    parameters = inspect.signature(functions.update).parameters.values()
    accepts_kwargs = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    kwargs = {"value": value, "grad": gradient, "value_fn": objective} if accepts_kwargs else {}
    change, state = functions.update(gradient, state, point, **kwargs)
    return (point + change).astype(point.dtype), state


def _to_bytes(a: Any) -> bytes:
    is_key = jax.dtypes.issubdtype(jax.typeof(a).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(a) if is_key else a).tobytes()
