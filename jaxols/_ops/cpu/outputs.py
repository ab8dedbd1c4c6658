"""Where each scalar result of the fused kernels is, as records whose fields hold indices."""

from typing import Any

from ..records import ActiveSetSearch, DualNorms, DualStepNorms, FactorNorms, RowChecks, StepNorms


def _number_fields(record: Any, start: int = 0) -> Any:
    return record._make(range(start, start + len(record._fields)))


# Entries of `Task.output_norms`.
FACTOR = _number_fields(FactorNorms)
CHECKS = _number_fields(RowChecks, len(FACTOR))
NORM_COUNT = len(FACTOR) + len(CHECKS)
DUAL = _number_fields(DualNorms)

# Rows of `Task.output_targets`.
STEP = _number_fields(StepNorms)
INTERCEPT, TSS, TARGET_ROW_COUNT = range(len(STEP), len(STEP) + 3)
DUAL_STEP = _number_fields(DualStepNorms)

# Rows of `Task.output_columns`, up to `rss`.
SEARCH = _number_fields(ActiveSetSearch)
