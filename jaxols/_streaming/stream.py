"""One fit from chunks of rows that never have to be in memory together."""

import contextlib
import importlib.util
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._execution.jit_cache import cached_jit
from .._model.alignment import UNNAMED, ColumnNames, align_rows, select_columns
from .._model.conversion import as_numbers, as_real, is_traced
from .._model.inputs import Data, check_data, check_flag, get_working_dtype, raise_for_invalid
from .._model.narrowing import check_narrowing
from .._model.penalty_inputs import NO_PENALTY, Bounds, check_penalty, raise_for_invalid_penalty
from .._model.result import Fit
from .blocks import Packer, StreamBlock
from .layers import Layers
from .moments import Moments, merge_moments, summarise_data

# Large chunks that are already on a device stay there, for up to this many distinct shapes.
_MAX_DEVICE_SHAPES = 2
_MIN_DEVICE_CHUNK_SIZE = 2**14  # The minimum `X.size` of a large chunk.


def fit_stream(
    chunks: Iterable[tuple],
    *,
    intercept: bool = True,
    ridge: ArrayLike = NO_PENALTY,
    lasso: ArrayLike = NO_PENALTY,
    bounds: Bounds = None,
    standardize: bool = False,
    progress: bool | None = None,
) -> Fit:
    """Fit all the rows that `chunks` yields, in one pass and in constant memory.

    Chunks may have any number of rows, and the iterable may reuse its arrays. The next chunk is
    read while the previous one is being summarised. Under `jit`, use `Moments` instead.

    Args:
        chunks: Yields `(X, y)` or `(X, y, weights)`, each as for `fit`. An `X` of (layers, n, p)
            gives a batch of fits.
        intercept: Whether to fit an intercept.
        ridge, lasso, bounds, standardize: As for `fit`.
        progress: Whether to show a progress bar. By default, it is shown for long runs on a
            terminal, if tqdm is installed.

    Raises:
        ValueError: For an invalid chunk, with its index, and if there are no chunks.

    Example:
        >>> import jaxols
        >>> chunks = [([0.0, 1.0], [1.0, 3.0]), ([2.0, 3.0, 4.0], [2.0, 5.0, 4.0])]
        >>> print(f"{jaxols.fit_stream(chunks).coef[0]:.2f}")
        0.80
    """
    check_flag("intercept", intercept)
    penalty_args = ridge, lasso, bounds, standardize

    def check_penalty_args(first: Data, names: ColumnNames) -> None:
        raise_for_invalid_penalty(check_penalty(first, names, *penalty_args), first.dtype)

    return summarise_stream(chunks, progress, "fit_stream", check_penalty_args)._fit_for_caller(
        intercept, *penalty_args
    )


def summarise_stream(
    chunks: Iterable[tuple], progress: bool | None, title: str, check: Callable | None = None
) -> Moments:
    """Summarise `chunks`, with a progress bar labelled `title`.

    `check(data, names)` runs on the first non-empty chunk, so that an invalid option fails early.
    """
    if not hasattr(chunks, "__iter__") and not hasattr(chunks, "__getitem__"):
        raise TypeError(f"chunks must be an iterable of (X, y), but is a {type(chunks).__name__}.")
    layers = Layers()
    accumulators: list[_Accumulator] = []
    with _create_progress_bar(chunks, progress, title) as bar:
        for index, chunk in enumerate(chunks):
            with _add_error_context(f"chunk {index}"):
                parts = layers.split(chunk)
            accumulators = accumulators or [
                _Accumulator(check, layers.format_title(i), len(parts)) for i in range(len(parts))
            ]
            for accumulator, part in zip(accumulators, parts, strict=True):
                with _add_error_context(f"{accumulator.layer}chunk {index}"):
                    data = accumulator.check_chunk(part)
                accumulator.add(index, data)
            if bar is not None:
                bar.update()
    if not accumulators:
        raise ValueError(
            "chunks yielded nothing, so not even the number of columns is known. If it is a "
            "generator, it may have been used up already."
        )
    layer_moments = [accumulator.finish() for accumulator in accumulators]
    moments = layer_moments[0] if layers.count is None else _stack_layers(layer_moments)
    return accumulators[0].names.attach_to(moments)


@cached_jit()
def _stack_layers(layers: list[Moments]) -> Moments:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)


@cached_jit()
def _copy_data(data: Data) -> Data:
    return jax.tree.map(jnp.copy, data)


@contextlib.contextmanager
def _add_error_context(location: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        error_type = ValueError if isinstance(error, ValueError) else TypeError
        raise error_type(f"In {location}: {error}") from error


def _create_progress_bar(
    chunks: Iterable, progress: bool | None, title: str
) -> contextlib.AbstractContextManager:
    installed = progress is not False and importlib.util.find_spec("tqdm") is not None
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    if not (installed and on_terminal if progress is None else check_flag("progress", progress)):
        return contextlib.nullcontext()
    if not installed:
        raise ImportError("progress=True needs tqdm. Install it: pip install 'jaxols[progress]'.")
    from tqdm import tqdm  # noqa: PLC0415

    count = None
    with contextlib.suppress(TypeError):  # A data loader may have a `__len__` that raises.
        count = len(chunks) if isinstance(chunks, Sized) else None
    return tqdm(total=count, desc=title, unit=" chunks", delay=0 if progress else 2)


def _as_data(chunk: Any, names: ColumnNames) -> Data:
    X, y, weights = (*chunk, None)[:3]
    X, y, weights = align_rows(
        X=select_columns("X", X, names.X), y=names.match_y(y), weights=weights
    )
    X, y = as_numbers("X", X), as_numbers("y", y)
    weights = None if weights is None else as_real("weights", weights)
    if any(map(is_traced, (X, y, weights))):
        raise TypeError("a stream needs concrete arrays. Under jit or grad, use Moments.")
    rows = X.shape[:1]
    has_equal_rows = y.shape[:1] == rows and (weights is None or weights.shape == rows)
    if has_equal_rows and {X.ndim, y.ndim} <= {1, 2}:
        return Data(X, y, weights, None)
    return check_data(X, y, weights)


class _Accumulator:
    """The running summary of one layer. Each block is validated after the next is submitted."""

    def __init__(self, check: Callable | None, layer: str, layers: int) -> None:
        self.check, self.layer, self.packer, self.names = check, layer, Packer(layers), UNNAMED
        self.first: Data | None = None  # Empty arrays like those of the first rows.
        self.empty: Data | None = None
        self.shapes: set[tuple] = set()
        self.moments: Moments | None = None
        self.pending_block: tuple[StreamBlock, Moments] | None = None

    def check_chunk(self, chunk: Any) -> Data:
        """Convert `chunk` to `Data`, and check it against the first non-empty chunk."""
        data = _as_data(chunk, self.names)
        if len(data.X) == 0:
            return data
        self.names = self.names.fill_missing(ColumnNames.from_tables(*chunk[:2]))
        if self.first is None:
            X, y = (np.empty((0, *a.shape[1:]), a.dtype) for a in data[:2])
            self.first = Data(X, y, None, None)
            if self.check is not None:
                self.check(data, self.names)
        first = self.first
        if (data.columns, data.y.shape[1:]) != (first.columns, first.y.shape[1:]):
            raise ValueError(
                f"X has shape {data.X.shape} and y has shape {data.y.shape}, but the rows before "
                f"had shapes {first.X.shape[1:]} and {first.y.shape[1:]}."
            )
        dtype = get_working_dtype(*first[:2])
        if (promoted := get_working_dtype(*first[:2], *data[:2])) != dtype:
            raise TypeError(
                f"the rows are {promoted}, but those before were {dtype}. Cast all to one dtype."
            )
        return data

    def add(self, index: int, data: Data) -> None:
        if len(data.X) == 0:
            self.empty = data
        elif self._stays_on_device(data):
            # JAX may still be reading the chunk from a host buffer that the caller will reuse.
            jax.block_until_ready(data)
            # The copy is asynchronous, and lets the caller donate or delete its own arrays.
            self._submit_block(StreamBlock(_copy_data(data), [(index, 0, slice(None))]))
        else:
            for block in self.packer.add(index, data, self.dtype):
                self._submit_block(block)

    def finish(self) -> Moments:
        for block in self.packer.flush():
            self._submit_block(block)
        self._check_pending_block()
        return self.moments or Moments.of(*self.empty[:3])  # type: ignore[index]

    @property
    def dtype(self) -> np.dtype:
        return get_working_dtype(*self.first[:2])  # type: ignore[index]

    def _stays_on_device(self, data: Data) -> bool:
        if not isinstance(data.X, jax.Array) or get_working_dtype(*data[:2]) != self.dtype:
            return False
        shapes = tuple((a.shape, a.dtype) for a in jax.tree.leaves(data))
        if data.X.size >= _MIN_DEVICE_CHUNK_SIZE and len(self.shapes) < _MAX_DEVICE_SHAPES:
            self.shapes.add(shapes)
        return shapes in self.shapes or not data.X.is_fully_addressable

    def _submit_block(self, block: StreamBlock) -> None:
        block_moments = summarise_data(block.data)
        self.moments = (
            block_moments if self.moments is None else merge_moments(self.moments, block_moments)
        )
        # Waiting for the previous block bounds memory, and frees its buffer for the next block.
        self._check_pending_block()
        self.pending_block = block, block_moments

    def _check_pending_block(self) -> None:
        if self.pending_block is None:
            return
        (block, block_moments), self.pending_block = self.pending_block, None
        with _add_error_context(self.layer + block.location):
            for name, array in zip(("X", "y", "weights"), block.data, strict=False):
                if isinstance(array, np.ndarray):
                    check_narrowing(name, array, self.dtype, block.data.weights, variation=False)
        if not block_moments.is_invalid():
            return
        for index, row_offset, rows in block.sources:
            with _add_error_context(
                f"{self.layer}chunk {index}"
                + f", counting from its row {row_offset}" * (row_offset > 0)
            ):
                raise_for_invalid(jax.tree.map(operator.itemgetter(rows), block.data))
        raise ValueError(
            f"In {self.layer}{block.location}: X or y holds integers that {self.dtype} cannot "
            "tell apart. Subtract an offset first."
        )
