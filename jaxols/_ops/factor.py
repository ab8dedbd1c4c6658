"""The factorisation of a Gram matrix. `_linalg/elimination.py` holds the references."""

from typing import Any

import jax

from .._linalg import elimination
from .._linalg.elimination import Basis
from .gpu import support
from .primitive import Operation


def describe_basis(gram: Any, **_: Any) -> Any:
    return Basis._make([gram, jax.ShapeDtypeStruct(gram.shape[:1], bool)])


factor_gram = Operation(
    "factor_gram",
    elimination.eliminate,
    describe_basis,
    "jaxols._ops.cpu.elimination:factor_gram",
    cuda="jaxols._ops.gpu.lowerings:factor_gram",
    prefers_cuda=support.supports_factor,
)
inverse_cholesky = Operation(
    "inverse_cholesky",
    elimination.inverse_cholesky,
    lambda gram: gram,
    "jaxols._ops.cpu.elimination:inverse_cholesky",
)
