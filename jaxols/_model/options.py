"""Validation of solver options."""

import numbers
from typing import Any


def check_rtol(rtol: Any) -> None:
    if rtol is not None and not (isinstance(rtol, numbers.Real) and 0 <= float(rtol) < 1):
        raise ValueError(f"rtol must be None or a number in [0, 1), but is {rtol!r}.")


def check_count(name: str, count: Any, minimum: int = 1) -> None:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < minimum:
        raise ValueError(
            f"{name} must be an integer of at least {minimum}, but is {count!r}. "
            "Under jit, pass it as a static argument."
        )
