"""The one argument of every kernel: the sizes, buffers and scratch memory of one batch element.

A call sets the fields that its kernel reads, and the others are zero. `A = [1, X - shift]` has
`m = p + 1` columns. Unless a shape is given, a scratch pointer is a row of `stride` numbers, which
is zero after the first `m`. A matrix with one row for each target has rows of that kind.
"""

from .memory import define_cast
from .structs import IntegerPointer, Pointer, define_struct
from .xla_ffi import CallFrame


@define_struct
class Task:
    # Set by the handler.
    frame: CallFrame
    thread_count: int  # That this element may use.
    worker_scratch: Pointer  # (thread_count, worker_size)
    worker_size: int
    element_count: int  # The number of consecutive tasks that this call of the kernel gets.
    task_bytes: int  # The distance between them.

    n: int
    m: int
    k: int
    stride: int  # `m`, padded to whole vectors.

    # The rows: addresses, and indices into `widen.DTYPES`.
    X: int
    X_low: int  # The low parts of a double-double `X`.
    X_dtype: int
    y: int
    y_dtype: int
    y_itemsize: int
    y_row_step: int
    y_target_step: int
    weights: int  # Zero if there are none.
    weights_dtype: int
    has_intercept: int

    # Operands, cast to float64 and unpadded. Null if absent.
    input_shift_x: Pointer  # (p,)
    input_shift_y: Pointer  # (k,)
    input_scale_x: Pointer  # (p,)
    input_scale_y: Pointer  # (k,)
    input_gram: Pointer  # (m, m)
    input_cross: Pointer  # (m, k)
    input_squares: Pointer  # (k,)
    input_gram_low: Pointer  # With the next two, the low parts of sums that replace the rows.
    input_cross_low: Pointer
    input_squares_low: Pointer
    input_segment: Pointer  # (4,): see `select_segment`. For windows, the chunk's index first.
    input_records: Pointer  # (chunk count, record_size)
    input_tolerance: Pointer  # (m,)
    input_ridge: Pointer  # (p,), or () if `ridge_step` is zero.
    ridge_step: int
    input_high: Pointer  # (m, k)
    input_low: Pointer  # (m, k)
    input_vectors: Pointer  # (n, k)
    input_vectors_low: Pointer  # (n, k)
    input_active: Pointer  # (k,)
    input_direction: Pointer  # (p,)
    input_margins: Pointer  # (p,)

    # Results in float64, unpadded. Null if they are not requested.
    output_shift_x: Pointer  # (p,)
    output_shift_y: Pointer  # (k,)
    output_matrix: Pointer  # (m, m)
    output_matrix_low: Pointer
    output_targets_low: Pointer
    output_columns: Pointer  # (count, m): one row for each quantity.
    output_high: Pointer  # (m, k)
    output_low: Pointer  # (m, k)
    output_targets: Pointer  # (count, k): one row for each quantity.
    output_norms: Pointer  # (count,)
    output_is_triangular: Pointer  # ()

    # A packed row is `scale * [0, X] - shift`, so `shift[0]` is -1. `origin` is the zero shift.
    scale: Pointer
    shift: Pointer
    origin: Pointer
    scale_y: Pointer  # (k,)
    shift_y: Pointer  # (k,)

    # Cross-products. The sums of one piece of the rows are three consecutive arrays: the upper
    # triangle of `A.T @ A`, a row of `y.T @ A` for each target, and the squares of `y`.
    gram: Pointer  # (piece_count, gram_size). The total ends up in the first.
    gram_size: int
    cross_offset: int
    squares_offset: int
    piece_count: int
    group_count: int
    max_group_count: int
    extended_width: int  # Of a row `[A y]`, padded to whole vectors.
    extended_step: int  # Between the packed rows of a block of double-double numbers.
    is_split: int
    row_bytes: int  # Of `X`.
    prefetch_step: int  # The bytes that a tile prefetches for each pair of rows.

    # Passes that multiply the rows by a few vectors.
    pass_piece_count: int
    pass_block_rows: int
    pass_partials: Pointer  # (pass_piece_count, pass_partial_size)
    pass_partial_size: int
    pass_shift: Pointer
    pass_first: Pointer  # (pass_vector_count, stride)
    pass_second: Pointer  # (pass_vector_count, stride)
    pass_vector_count: int
    pass_has_targets: int
    gradient: Pointer  # (pass_vector_count, stride)
    residual_squares: Pointer  # (pass_vector_count,)

    # Elimination. Row `i` of the tableau is its Schur complement and then its combination.
    tableau: Pointer  # (m, tableau_stride)
    tableau_stride: int
    ridge: Pointer
    squares: Pointer  # The diagonal of the penalised Gram matrix.
    tolerance: Pointer
    pivot_floor: Pointer
    independent: Pointer  # 1 or 0.
    pending: IntegerPointer  # The indices of the dependent columns.
    pending_count: int
    needs_pivoting: int  # Whether the interleaved kernel left this element unfinished.
    is_triangular: int  # Whether combination `i` involves no column after `i`.
    update_start: int  # The pivots whose update of the later rows is in progress.
    update_end: int
    update_row_end: int
    max_growth: float

    # The fused solve. Its scalars are the fields of `Tolerances`.
    spread_noise: float
    offset_noise: float
    rounding: float
    row_margin: float
    projection_error: float
    is_double: int
    null_capacity: int
    mean: Pointer
    spread: Pointer
    norm: Pointer
    reciprocal: Pointer
    noise: Pointer
    probe: Pointer
    work: Pointer  # (3, stride)
    high: Pointer  # (k, stride): the unknowns, as double-double numbers.
    low: Pointer  # (k, stride)
    change: Pointer  # (max(k, null_capacity), stride), and as much again for partial sums.
    energy: Pointer  # (max(k, null_capacity),)
    null_vectors: Pointer  # (2, null_capacity, stride)

    # Windows.
    window: int  # Zero for all rows so far.
    chunk_length: int
    record_size: int
    records: Pointer  # (count, record_size)

    # An active set. `independent` marks its free unknowns, and `update_start` is the pivot.
    input_slope: Pointer  # (m,)
    input_lower: Pointer  # (m,)
    input_upper: Pointer  # (m,)
    input_factors: Pointer  # (factor_count,)
    input_modes: Pointer  # (factor_count,)
    input_starts: Pointer  # (factor_count, 3, m)
    factor_count: int
    max_step_count: int
    pivot_reciprocal: float
    point: Pointer  # With the next two, as in `SearchState`.
    values: Pointer
    slopes: Pointer

    # The dual, whose `m` is `n`.
    column_count: int  # Of `X`.
    shift_row: int
    roots: Pointer  # Of the weights.
    constant: Pointer  # The weighted ones, of length one. Zeros if there is no intercept.


as_task = define_cast(Task)
