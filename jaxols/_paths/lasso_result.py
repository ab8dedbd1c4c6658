"""The result type of `lasso_path`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._exported import exported_as
from .._model.batch import index_batch
from .._model.compiled import compile_method, map_over_status_axes
from .._model.inputs import check_flag
from .._model.result import Fit, format_briefly
from .._model.status import Status
from .._stored import stored_as
from .result import find_best_indices


@exported_as("jaxols.TargetChoices")
class TargetChoices(NamedTuple):
    """The errors on the shared grid, and each target's best lasso and fit on its separate grid."""

    errors: Array  # (L, k)
    lassos: Array  # (k,)
    fit: Fit


def select_per_target(fits: Fit, indices: Array) -> Fit:
    """From a batch of `fits` of k targets, take target `j` from batch element `indices[j]`."""
    take = jax.vmap(lambda a, i: a[i], (-1, 0), -1)
    fields = {
        name: take(getattr(fits, name), indices) for name in ("coef", "intercept", "rss", "r2")
    }
    counts = {name: getattr(fits, name)[indices].max() for name in ("rank", "status", "steps")}
    return dataclasses.replace(fits, **fields, **counts)


@stored_as("jaxols")
@exported_as("jaxols.LassoPath")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class LassoPath:
    """Lasso fits for L penalties: a pytree. Under `vmap` every field gains leading batch axes.

    Attributes:
        lassos: (L,), in the order given.
        fits: A batch of the L fits to all the rows.
        cv_error: (L,) or (L, k), the weighted mean of the squared errors on held-out rows. `None`
            without folds.
        status: The worst status of any fit, including the fits to the folds.

    Example:
        >>> import jaxols
        >>> path = jaxols.lasso_path([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], [20, 1], folds=5)
        >>> print(f"lasso {path.best_lasso():g}, slope {path.best().coef[0]:.2f}")
        lasso 1, slope 0.75
    """

    lassos: Array
    fits: Fit
    cv_error: Array | None
    status: Array
    _errors: Array | TargetChoices | None  # (L, k): the squared errors of `y * _scale_y`.
    _scale_y: Array | None

    @property
    def coef(self) -> Array:
        """(L, p) or (L, p, k): the coefficients for every penalty."""
        return self.fits.coef

    @property
    def intercept(self) -> Array:
        """(L,) or (L, k): the intercept for every penalty."""
        return self.fits.intercept

    def best_lasso(self, per_target: bool = False) -> Array:
        """Return the first lasso of minimum `cv_error`: overall, or (k,) if `per_target`."""
        return self._get_best(per_target)[0]

    def best(self, per_target: bool = False) -> Fit:
        """Return the `Fit` to all rows with `best_lasso(per_target)`."""
        return self.fits._names.attach_to(self._get_best(per_target)[1])

    def check(self) -> LassoPath:
        """Return the path if every batch element's status is `OK`, and otherwise raise."""
        dataclasses.replace(self.fits, status=self.status).check()
        return self

    def __getitem__(self, index: Any) -> LassoPath:
        """Select batch elements. For the fit of one lasso, index `fits`."""
        return index_batch(self, self.status.shape, index)

    def __repr__(self) -> str:
        fields = (
            f"{n}={format_briefly(getattr(self, n), n)}" for n in ("lassos", "cv_error", "status")
        )
        return f"LassoPath({', '.join(fields)})"

    def _get_best(self, per_target: bool) -> tuple[Array, Fit]:
        if self.cv_error is None:
            raise ValueError("This path was not scored. Pass folds to lasso_path, such as folds=5.")
        return self._find_best_fits()[check_flag("per_target", per_target)]

    @compile_method
    def _find_best_fits(self) -> tuple:
        """Return the best `(lasso, fit)` over all targets, and the best for each target."""

        def select_best(path: LassoPath) -> tuple:
            choices = path._errors if isinstance(path._errors, TargetChoices) else None
            best = find_best_indices(choices.errors if choices else path._errors, path._scale_y)  # type: ignore[arg-type]
            fits = path.fits
            lassos = jnp.where(path.status == Status.INVALID_INPUT.value, jnp.nan, path.lassos)
            overall_fit = dataclasses.replace(fits[best[0]], status=path.status)
            if fits.intercept.ndim == 1:
                return ((lassos[best[0]], overall_fit),) * 2
            per_target_fit = choices.fit if choices else select_per_target(fits, best[1:])
            per_target_fit = dataclasses.replace(per_target_fit, status=path.status)
            return (lassos[best[0]], overall_fit), (
                choices.lassos if choices else lassos[best[1:]],
                per_target_fit,
            )

        return map_over_status_axes(self.status, select_best)(self)
