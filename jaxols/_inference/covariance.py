"""The covariance estimators of `infer`. Each supplies the meat of a sandwich estimator.

A sandwich estimator is `bread @ meat @ bread`. The design's columns are orthonormalised first, so
the bread is the identity and the meat is the covariance of the rows' scores, divided by `sigma**2`.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays import adjoint_matmul, divide, matmul
from .._execution import control
from .._execution.batches import map_in_batches
from .._execution.tuning import dispatch_by_platform
from .._execution.xla_hints import materialize_once
from .._exported import exported_as
from .._model import labels as groups
from .._model.alignment import RowLabels, find_row_order
from .._model.conversion import is_traced
from .._model.design import Design
from .._model.inputs import check_flag
from .._model.options import check_count
from .._model.problem import static_field
from .._ops.blocks import Block
from .._stored import stored_as


@dataclasses.dataclass(frozen=True)
class Scores:
    """The inputs of a meat matrix. A row's score is its whitened design times its residual."""

    design: Design
    basis: Array  # Whitens `[1, x - shift]`.
    residuals: Callable[[Block], Array]  # Divided by `sigma`.
    count: Array
    dof: Array
    tolerance: Array  # The rounding error of a leverage.

    def whiten_block(self, block: Block) -> Array:
        return matmul(block.x, self.basis[1:]) + block.sqrt_weights[:, None] * self.basis[0]

    def compute_ratio(self, numerator: Array, denominator: Array) -> Array:
        return divide(numerator.astype(self.basis.dtype), denominator.astype(self.basis.dtype))

    def compute_gram(self, raw_scores: Array) -> Array:
        """Whiten `raw_scores` (scores, or sums of scores) and return their Gram matrix."""
        whitened = matmul(raw_scores, self.basis)
        return adjoint_matmul(whitened, whitened)

    def map_targets(self, compute_meat: Callable[[Array], Array]) -> Array:
        """Apply `compute_meat` to each target's unwhitened scores, (n, p + 1)."""
        block = self.design.build_full_block()

        def compute_target_meat(residual: Array) -> Array:
            return compute_meat(
                jnp.concatenate([block.sqrt_weights[:, None], block.x], 1) * residual[:, None]
            )

        return map_in_batches(compute_target_meat, self.residuals(block).T, block.x.size)


@exported_as("jaxols.Meat")
class Meat(NamedTuple):
    matrix: Array | None  # (k, p + 1, p + 1). `None` is the identity.
    dof: Array  # The degrees of freedom of t and F tests.
    clusters: Array | None = None
    saturated: Array | None = None  # The number of rows whose leverage is one.
    noise: Array | None = None  # (k,): the variance that rounding the residuals could produce.


@stored_as("jaxols")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Classical:
    """Errors are independent, with a variance of `sigma**2 / weight`.

    Example:
        >>> import jaxols
        >>> result = jaxols.infer([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], cov=jaxols.Classical())
        >>> print(f"{result.stderr[1]:.4f}")
        0.3464
    """

    def describe(self) -> str:
        return "classical: they assume independent errors of equal variance"

    def compute_meat(self, scores: Scores) -> Meat:
        return Meat(None, scores.dof)


@stored_as("jaxols")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HC:
    """Errors are independent, with variances that may differ: White's covariance and its variants.

    Args:
        kind: 0 uses the squared residuals. 1 multiplies them by `n / dof`, as Stata's `robust`
            does. 2 divides each by one minus its leverage, and 3 by the square of that.

    Example:
        >>> import jaxols
        >>> result = jaxols.infer([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], cov=jaxols.HC(0))
        >>> print(f"{result.stderr[1]:.4f}")
        0.2040
    """

    kind: int = static_field(3)

    def __post_init__(self) -> None:
        if isinstance(self.kind, bool) or is_traced(self.kind) or self.kind not in range(4):
            raise ValueError(f"HC's kind must be 0, 1, 2 or 3, but is {self.kind!r}.")

    def describe(self) -> str:
        return f"robust to heteroskedasticity (HC{self.kind})"

    def compute_meat(self, scores: Scores) -> Meat:
        def summarise_block(block: Block) -> tuple[Array, Array]:
            design, residuals = scores.whiten_block(block), scores.residuals(block)
            gap = 1 - (design * design).sum(1)
            saturated = gap <= scores.tolerance
            if self.kind > 1:
                nonzero_gap = jnp.where(saturated, 1, gap)
                inflation = 1 / nonzero_gap if self.kind == 3 else lax.rsqrt(nonzero_gap)
                residuals *= jnp.where(saturated, 0, inflation)[:, None]

            def compute_target_meat(residual: Array) -> Array:
                return scores.design.multiply_self(design * residual[:, None])

            return map_in_batches(compute_target_meat, residuals.T, design.size), saturated.sum(
                dtype=jnp.int32
            )

        matrix, saturated = scores.design.reduce(summarise_block)
        if self.kind == 1:
            matrix *= scores.compute_ratio(scores.count, scores.dof)
        return Meat(matrix, scores.dof, saturated=saturated)


@stored_as("jaxols")
@jax.tree_util.register_pytree_node_class
class Cluster:
    """Errors may be correlated within a cluster, or within a cluster of either of two groupings.

    Tests have one degree of freedom fewer than there are clusters, in the grouping with fewer.

    Args:
        labels: (n,). Numbers, text, dates or any other hashable values; numbers if traced.
            A pandas Series is matched to the rows by its index.
            For `jaxols.frame.ols`, also the name of a column.
        other_labels: (n,), for two-way clustering.
        small_sample: Whether to multiply by `G / (G - 1) * (n - 1) / dof` for `G` clusters, as
            Stata does. Each of the three terms of two-way clustering has its own `G`.

    Example:
        >>> import jaxols
        >>> schools = jaxols.Cluster(["a", "a", "b", "b", "c"])
        >>> print(jaxols.infer([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], cov=schools).test_dof)
        2
    """

    NAMES = "labels", "other_labels"
    columns: tuple[str, ...] = ()  # The column names, if the labels were passed by name.
    _row_labels: RowLabels = RowLabels()

    def __init__(self, labels: Any, other_labels: Any = None, *, small_sample: bool = True) -> None:
        self.small_sample = check_flag("small_sample", small_sample)
        if isinstance(labels, str) and isinstance(other_labels, str | None):
            self.columns = (labels,) if other_labels is None else (labels, other_labels)
            return
        self._row_labels = RowLabels.find(labels=labels, other_labels=other_labels)
        self.codes = [groups.encode_user_labels("labels", labels).codes]
        if other_labels is not None:
            other_labels = self._row_labels.align_rows("other_labels", other_labels)
            first = self.codes[0]
            second = groups.encode_user_labels("other_labels", other_labels).codes
            if first.shape != second.shape:
                raise ValueError(
                    f"labels has shape {first.shape} and other_labels has shape {second.shape}, "
                    "but both need one label for each row."
                )
            self.codes += [second, groups.intersect_groups(first, second)]
        self.capacities = tuple(map(_choose_capacity, self.codes))

    def align_to_rows(self, rows: RowLabels) -> Cluster:
        """Return this estimator with any indexed labels reordered to match `rows`."""
        label_index = self._row_labels
        order = find_row_order(label_index.owner, label_index.index, rows.index, rows.owner)
        if order is None:
            return self
        cluster = copy.copy(self)
        cluster.codes, cluster._row_labels = [codes[order] for codes in self.codes], rows
        return cluster

    def tree_flatten(self) -> tuple[list, tuple]:
        return self.codes, (self.small_sample, self.capacities)

    @classmethod
    def tree_unflatten(cls, aux_data: tuple, codes: list) -> Cluster:
        cluster = object.__new__(cls)
        cluster.codes, (cluster.small_sample, cluster.capacities) = list(codes), aux_data
        return cluster

    def __repr__(self) -> str:
        arguments = map(repr, self.columns) if self.columns else self.NAMES[: len(self.codes)]
        return f"Cluster({', '.join(arguments)})"

    def describe(self) -> str:
        return "robust to clustering" + " in two ways" * (len(self.codes) > 1)

    def compute_meat(self, scores: Scores) -> Meat:
        present = scores.design.problem.row_mask

        def compute_term(codes: Array, capacity: int) -> tuple[Array, Array]:
            codes = jnp.pad(codes, (0, len(present) - len(codes)))
            count = groups.count_groups(codes, present)
            matrix = scores.map_targets(
                lambda rows: scores.compute_gram(jax.ops.segment_sum(rows, codes, capacity))
            )
            if self.small_sample:
                matrix *= scores.compute_ratio(count, count - 1)
                matrix *= scores.compute_ratio(scores.count - 1, scores.dof)
            return matrix, count

        matrices, counts = zip(
            *map(compute_term, self.codes, self.capacities, strict=True), strict=True
        )
        matrix = matrices[0] if len(matrices) == 1 else matrices[0] + matrices[1] - matrices[2]
        clusters = jnp.stack(counts[:2])
        return Meat(matrix, clusters.min() - 1, clusters)


def _choose_capacity(codes: Any) -> int:
    """Return a bound on the cluster count: one of two values, so new labels rarely recompile."""
    small_capacity = min(len(codes), max(len(codes) // 16, 4096))
    return (
        small_capacity
        if not is_traced(codes) and codes.max(initial=0) < small_capacity
        else len(codes)
    )


@stored_as("jaxols")
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NeweyWest:
    """The rows are a time series, whose errors may be correlated up to `lags` rows apart.

    Rows of weight zero are skipped, so that their neighbours are adjacent.

    Args:
        lags: The last lag that Bartlett's kernel includes.
        small_sample: Whether to multiply by `n / dof`, as Stata's `newey` does.

    Example:
        >>> import jaxols
        >>> result = jaxols.infer([0, 1, 2, 3, 4], [1, 3, 2, 5, 4], cov=jaxols.NeweyWest(1))
        >>> print(f"{result.stderr[1]:.4f}")
        0.1862
    """

    lags: int = static_field()
    small_sample: bool = static_field(True)

    def __post_init__(self) -> None:
        check_count("lags", self.lags, minimum=0)
        check_flag("small_sample", self.small_sample)

    def describe(self) -> str:
        return f"robust to heteroskedasticity and autocorrelation (Newey-West, {self.lags} lags)"

    def compute_meat(self, scores: Scores) -> Meat:
        problem = scores.design.problem
        # Bartlett's weight for two rows is the fraction of windows that contain both. The scores
        # sum to zero, so windows that contain every row contribute nothing.
        window = min(int(self.lags) + 1, problem.row_count)

        window_count = problem.row_count + window - 1

        def accumulate_block(
            state: tuple[Array, Array], block: Array
        ) -> tuple[tuple[Array, Array], None]:
            rows = jnp.concatenate([state[1], block])
            return (
                state[0] + scores.compute_gram(_compute_moving_sums(rows, window)),
                rows[len(block) :],
            ), None

        def compute_target_meat(block_count: int, rows: Array) -> Array:
            length = -(-window_count // block_count)
            if problem.weights is not None:
                positions = jnp.cumsum(problem.row_mask, dtype=jnp.int32) - 1
                rows = jax.ops.segment_sum(rows, positions, len(rows), indices_are_sorted=True)
            rows = jnp.pad(rows, ((0, block_count * length - len(rows)), (0, 0)))
            initial_state = jnp.zeros_like(scores.basis), jnp.zeros_like(rows[: window - 1])
            return control.scan(
                accumulate_block, initial_state, rows.reshape(block_count, length, -1)
            )[0][0]

        matrix = dispatch_by_platform(
            lambda tuning: max(window_count // max(tuning.window_count, 4 * window), 1),
            lambda block_count: scores.map_targets(
                functools.partial(compute_target_meat, block_count)
            ),
        ) / float(self.lags + 1)
        if self.small_sample:
            matrix *= scores.compute_ratio(scores.count, scores.dof)
        return Meat(matrix, scores.dof)


def _compute_moving_sums(rows: Array, window: int) -> Array:
    """Sum every `window` adjacent rows, in log(window) steps and without subtraction."""
    if window == 1:
        return rows
    half_sums = materialize_once(_compute_moving_sums(rows, window // 2))
    count = len(rows) - window + 1
    sums = half_sums[:count] + half_sums[window // 2 :][:count]
    return sums + rows[window - 1 :] if window % 2 else sums


Covariance = Classical | HC | Cluster | NeweyWest
