"""One target's free columns and the inverse of their Gram matrix, for the derivative rule."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from ..._arrays import einsum


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ActiveSetInverse:
    """The inverse penalised Gram matrix of the centred free columns times `scale`, zero-padded.

    In a wide fit, `matrix` covers only the columns U in `slots`. The other free columns P have a
    ridge D, and are eliminated through the whitener `W` of `I + A_P D^-1 A_P^T`.
    """

    shift: Array
    mean_offset: Array
    scale: Array
    free: Array  # (p,)
    at_upper: Array  # (p,)
    matrix: Array  # (p, p), or the inverse of the Schur complement of the `slots`.
    slots: Array | None = None  # (m,)
    whitened: Array | None = None  # (n, m): `W^T A_U`.
    eliminated_map: Array | None = None  # (n, p): `W^T A_P D^-1`.
    reciprocals: Array | None = None  # (p,): `D^-1`.

    def solve(self, v: Array) -> Array:
        if self.slots is None:
            return _multiply_vector(self.matrix, v)
        if self.eliminated_map is None or self.whitened is None or self.reciprocals is None:
            return (
                jnp.zeros_like(v).at[self.slots].set(_multiply_vector(self.matrix, v[self.slots]))
            )
        image = _multiply_vector(self.eliminated_map, v)
        x_slots = _multiply_vector(
            self.matrix, v[self.slots] - _multiply_vector(self.whitened.T, image)
        )
        x_eliminated = self.reciprocals * v - _multiply_vector(
            self.eliminated_map.T, image + _multiply_vector(self.whitened, x_slots)
        )
        return x_eliminated.at[self.slots].set(x_slots)


def _multiply_vector(matrix: Array, v: Array) -> Array:
    return einsum("ij,j->i", matrix, v)
