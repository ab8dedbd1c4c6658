"""Many small fits under `vmap`."""

from ..fits import make_cases_for_all_kinds

CASES = make_cases_for_all_kinds(
    (49_153, 40, 5), (4099, 200, 11), (8191, 40, 20), (1021, 512, 32), (67, 1000, 90)
)
