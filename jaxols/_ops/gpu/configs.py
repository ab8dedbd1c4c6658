"""Tile sizes and splits for each kernel. They depend on the shapes alone."""

import math
from typing import NamedTuple

from ..._arrays import UNIT_ROUNDOFF

# The most columns of `[1 X y]`. With more, the accumulators no longer fit in registers.
MAX_GRAM_COLUMNS = 136
MAX_ELIMINATION_COLUMNS = 128
_MAX_NARROW_COLUMNS = 10
_MAX_UNROLLED_COLUMNS = 8
_WARP_SIZE = 32
# A small batch is split by rows until it has about this many warps: 16 on each of an H100's cores.
_WARP_COUNT = 2112
_MIN_SPLIT_ROWS = 256
# No running sum is longer than this.
_MAX_SUM_LENGTH = 2048


class GramConfig(NamedTuple):
    panel_widths: tuple[int, ...]  # Empty for `narrow_gram_kernel`.
    elements: int  # Of the batch, in one program.
    block_rows: int
    warp_count: int
    stage_count: int
    split_rows: int = _MAX_SUM_LENGTH
    split_counts: tuple[int, int] = (1, 1)  # The groups of splits, and the splits in each group.

    @property
    def is_narrow(self) -> bool:
        return not self.panel_widths

    def bound_summation_error(self, n: int) -> float:
        """Bound the error of a sum of products over `n` rows, over its terms' magnitudes.

        The 8 is for forming a term: a shift, a weight and its root on each side, and the product.
        """
        return (min(n, self.split_rows) + sum(self.split_counts) - 2 + 8) * UNIT_ROUNDOFF


class EliminationConfig(NamedTuple):
    is_batch_last: bool  # If so, each thread has a matrix of its own, and the steps are unrolled.
    elements: int
    tile_size: int
    warp_count: int


class ResidualConfig(NamedTuple):
    tile_size: int
    block_rows: int
    warp_count: int
    split_rows: int


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)


def _round_to_power_of_two(a: int) -> int:
    return 1 << (a - 1).bit_length()


def _choose_split_rows(n: int, warp_count: int, block_rows: int, limit: float = math.inf) -> int:
    """For a kernel that has `warp_count` warps on each split."""
    split_rows = max(_divide_up(n, max(_WARP_COUNT // warp_count, 1)), _MIN_SPLIT_ROWS)
    # Equal splits that fill the card a whole number of times leave no core idle at the end.
    split_rows = _divide_up(split_rows, max(math.ceil(split_rows / limit), 1))
    return _divide_up(split_rows, block_rows) * block_rows


def _choose_gram_tiles(batch_size: int, n: int, column_count: int) -> GramConfig:
    if column_count <= _MAX_NARROW_COLUMNS:
        elements = 8 if batch_size >= 8 and n <= 128 else 1
        return GramConfig((), elements, _WARP_SIZE // elements, 1, 3)
    padded = _divide_up(column_count, 8) * 8
    width, warp_count = (16, 1) if padded <= 48 else (32, 4) if padded <= 96 else (32, 8)
    last = [max(_round_to_power_of_two(padded % width), 8)] if padded % width else []
    return GramConfig((*[width] * (padded // width), *last), 1, 16, warp_count, 2)


def choose_gram_config(batch_size: int, n: int, column_count: int) -> GramConfig:
    config = _choose_gram_tiles(batch_size, n, column_count)
    warp_count = _divide_up(batch_size, config.elements) * config.warp_count
    split_rows = _choose_split_rows(n, warp_count, config.block_rows, _MAX_SUM_LENGTH)
    split_count = _divide_up(n, split_rows)
    group_count = 1 if split_count <= 2 * _MAX_SUM_LENGTH else math.isqrt(split_count)
    split_counts = group_count, _divide_up(split_count, group_count)
    return config._replace(split_rows=split_rows, split_counts=split_counts)


def choose_elimination_config(batch_size: int, column_count: int) -> EliminationConfig:
    # Triton's compiler does not terminate on a tile of two columns.
    tile_size = max(_round_to_power_of_two(column_count), _MAX_UNROLLED_COLUMNS)
    if tile_size <= _MAX_UNROLLED_COLUMNS and batch_size >= _WARP_SIZE:
        return EliminationConfig(True, _WARP_SIZE, tile_size, 1)
    return EliminationConfig(False, 1, tile_size, {64: 2, 128: 8}.get(tile_size, 1))


def choose_residual_config(vector_count: int, n: int, p: int) -> ResidualConfig:
    """For `vector_count` targets in the whole batch."""
    tile_size = _round_to_power_of_two(p)
    block_rows = min(max(256 // tile_size, 2), 32)
    split_rows = _choose_split_rows(n, vector_count, block_rows)
    return ResidualConfig(tile_size, block_rows, 1, split_rows)
