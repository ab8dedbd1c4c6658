"""One fit with many rows."""

from ..fits import make_cases_for_all_kinds

CASES = make_cases_for_all_kinds(
    (900_001, 7), (10_007, 50), (300_007, 37), (70_001, 111), (20_011, 700)
)
