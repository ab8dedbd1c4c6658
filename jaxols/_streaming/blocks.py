"""Repacks chunks of any length into fixed-length blocks, so that a stream compiles one program."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._arrays import get_real_dtype
from .._execution.rows import ALIGNMENT, allocate_aligned_zeros, get_max_product_rows
from .._model.inputs import Data

_BLOCK_BYTES = 2**25
_MIN_BLOCK_ROWS = 256


class StreamBlock(NamedTuple):
    data: Data  # Rows that no entry of `sources` covers have zero weight.
    # For each chunk: its index, the offset of the copied rows in it, and their slice of `data`.
    sources: list[tuple[int, int, slice]]

    @property
    def location(self) -> str:
        first, last = self.sources[0][0], self.sources[-1][0]
        return f"chunk {first}" if first == last else f"chunk {first} to chunk {last}"


class Packer:
    """A double buffer of rows. A block stays valid until the next one has been yielded.

    A stream has one `Packer` for each of its `layers`. With several, the byte budget is halved.
    """

    def __init__(self, layers: int = 1) -> None:
        self.byte_budget = _BLOCK_BYTES // min(layers, 2)
        self.buffers: list[Data] = []
        self.sources: list[tuple[int, int, slice]] = []
        self.filled = 0
        self.yielded = False

    def add(self, index: int, data: Data, dtype: np.dtype) -> Iterator[StreamBlock]:
        """Copy in a chunk that will be fitted in `dtype`, and yield the blocks that it fills."""
        X, y = np.asarray(data.X), np.asarray(data.y)
        weights = (
            np.broadcast_to(True, len(X)) if data.weights is None else np.asarray(data.weights)
        )
        yield from self._ensure_buffers((X, y, weights), dtype)
        offset = 0
        while offset < len(X):
            buffer = self.buffers[0]
            row_count = min(len(X) - offset, len(buffer.X) - self.filled)
            rows = slice(self.filled, self.filled + row_count)
            for target, source in zip(buffer, (X, y, weights), strict=False):
                target[rows] = source[offset : offset + row_count].reshape(target[rows].shape)
            self.sources.append((index, offset, rows))
            self.filled, offset = rows.stop, offset + row_count
            if self.filled == len(buffer.X):
                yield from self.flush()

    def flush(self) -> Iterator[StreamBlock]:
        """Yield the buffered rows, if any, as one block."""
        if not self.filled:
            return
        X, y, weights, _ = self.buffers[0]
        weights[self.filled :] = 0
        # A stream shorter than one block uses only a prefix of the buffer, which costs less.
        length = len(X) if self.yielded else _MIN_BLOCK_ROWS
        while length < self.filled:
            length *= 16
        block = StreamBlock(Data(X[:length], y[:length], weights[:length], None), self.sources)
        self.buffers.reverse()
        self.sources, self.filled, self.yielded = [], 0, True
        yield block

    def _ensure_buffers(
        self, arrays: tuple[np.ndarray, ...], dtype: np.dtype
    ) -> Iterator[StreamBlock]:
        """Ensure that the buffers hold `arrays` exactly, so that the cast error can be measured."""
        buffer_dtypes = [dtype, dtype, np.dtype(bool)]
        if self.buffers:
            buffer_dtypes = [a.dtype for a in self.buffers[0][:3]]
        required_dtypes = [
            _promote_buffer_dtype(a.dtype, b, dtype)
            for a, b in zip(arrays, buffer_dtypes, strict=True)
        ]
        if self.buffers and required_dtypes == buffer_dtypes:
            return
        yield from self.flush()
        X, y, _ = arrays
        min_rows = get_max_product_rows(X[0].size)
        length = max(
            self.byte_budget // max((X[0].size + y[0].size) * dtype.itemsize, 16), min_rows
        )
        length = -(-length // (64 * ALIGNMENT)) * 64 * ALIGNMENT
        shapes = [(length, *a.shape[1:]) for a in arrays]
        self.buffers = [
            Data._make([*map(allocate_aligned_zeros, shapes, required_dtypes, strict=True), None])
            for _ in range(2)
        ]


def _promote_buffer_dtype(
    chunk_dtype: np.dtype, buffer_dtype: np.dtype, working_dtype: np.dtype
) -> np.dtype:
    if chunk_dtype == buffer_dtype:
        return chunk_dtype
    return np.promote_types(
        buffer_dtype, get_real_dtype(working_dtype) if chunk_dtype.itemsize < 4 else chunk_dtype
    )
