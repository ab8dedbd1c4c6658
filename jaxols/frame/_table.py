"""Evaluates all of a formula's factors on one table, and finds the rows where all are defined."""

import ast
import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ._columns import reject_numeric_strings
from ._evaluate import Evaluation, Memory, OtherRowsError
from ._usage import collect_usages
from ._values import find_undefined_rows, has_rows, take_rows, to_factor
from ._variables import prepare_column


class EvaluatedFactors(NamedTuple):
    values: dict[str, Any]  # By factor, at the rows that are kept.
    row_mask: np.ndarray

    def drop_rows(self, dropped: np.ndarray) -> EvaluatedFactors:
        """Remove the rows in the mask `dropped`, which has one entry per currently kept row."""
        if not dropped.any():
            return self
        row_mask, rows = self.row_mask.copy(), np.flatnonzero(~dropped)
        row_mask[self.row_mask] = ~dropped
        return EvaluatedFactors(
            {name: take_rows(value, rows) for name, value in self.values.items()}, row_mask
        )


@dataclasses.dataclass
class FactorTable:
    """The syntax tree of each factor, and the values of the names in those trees."""

    trees: dict[str, ast.expr]
    columns: dict[str, Any]
    context: dict[str, Any]
    was_category: dict[str, bool] = dataclasses.field(default_factory=dict)
    adds_booleans: bool = True

    def missing(self) -> dict[str, np.ndarray]:
        """Return the mask of missing values for each column in which they drop the row."""
        usages = collect_usages(self.trees.values())
        return {
            name: values.isna().to_numpy()
            for name, values in self.columns.items()
            if name in usages and usages[name].required and isinstance(values, pd.Series)
        }

    def learn(self, row_mask: np.ndarray) -> tuple[EvaluatedFactors, Memory]:
        """Evaluate the factors, and fit their state to the rows at which all are defined."""
        memory: Memory = {}
        first = self.evaluate(row_mask, memory, learning=True)
        if memory and first.row_mask.any() and not np.array_equal(first.row_mask, row_mask):
            refitted_memory: Memory = {}
            second = self.evaluate(first.row_mask, refitted_memory, learning=True)
            # A term such as np.log(center(x)) would lose more rows each time.
            if np.array_equal(second.row_mask, first.row_mask):
                return second, refitted_memory
        return first, memory

    def evaluate(
        self, row_mask: np.ndarray, memory: Memory, learning: bool = False
    ) -> EvaluatedFactors:
        if not row_mask.any():
            return EvaluatedFactors({}, row_mask)
        values, errors, dropped = {}, [], np.zeros(np.count_nonzero(row_mask), bool)
        for name in self.trees:
            try:
                values[name], is_undefined = self._evaluate_factor(name, row_mask, memory, learning)
                dropped |= is_undefined
            except (ValueError, TypeError) as error:
                errors.append(error)
        result = EvaluatedFactors(values, row_mask).drop_rows(dropped)
        if not errors:
            return result
        if not dropped.any() or not result.row_mask.any():
            raise errors[0]
        # Retry: one term may have raised for a row that another term drops.
        if learning:
            memory.clear()
        return self.evaluate(result.row_mask, memory, learning)

    def _evaluate_factor(
        self, name: str, row_mask: np.ndarray, memory: Memory, learning: bool
    ) -> tuple[Any, np.ndarray]:
        tree, row_count = self.trees[name], int(np.count_nonzero(row_mask))
        usages = {
            column: usage
            for column, usage in collect_usages([tree]).items()
            if column in self.columns and usage.value
        }
        for usage in usages.values():
            usage.category |= usage.is_whole_factor and self.was_category.get(name, False)
        columns = {
            column: prepare_column(self.columns[column], usages[column], self.adds_booleans)
            for column in usages
        }
        try:
            value, is_undefined = Evaluation(columns, self.context, row_mask, memory, learning).of(
                tree
            )
            value = to_factor(value, row_count, self.was_category.get(name))
        except OtherRowsError:
            raise
        except Exception as error:
            for column, values in columns.items():
                if not usages[column].category and isinstance(values, pd.Series):
                    reject_numeric_strings(column, values)
            hint = " For a power, write ** in place of ^." * ("^" in name)
            raise ValueError(
                f"Unable to evaluate the term {name}. [{type(error).__name__}: {error}]{hint}"
            ) from error
        if not has_rows(value, row_count):
            raise ValueError(
                f"The term {name} does not give one value for each row. Compute it as a column of "
                "data instead."
            )
        return value, is_undefined | find_undefined_rows(value, row_count)
