"""Loads outside an operand, both vector widths, and an allocation that fails."""

import sys

import pytest
from subprocesses import TESTS, read_output, run_scenario, start_python

from jaxols._ops.cpu.compiler import LANES

pytestmark = pytest.mark.slow

OTHER_LANES = {4: 8, 8: 4}[LANES]


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("lanes", [4, 8])
def test_kernels_read_nothing_outside_their_operands(lanes):
    result = run_scenario("check_guard_pages", JAXOLS_LANES=lanes)
    assert result["lanes"] == lanes and result["program_count"] > 0


@pytest.mark.parametrize(
    "module",
    [f"test_primitives{suffix}.py" for suffix in ("", "_extended", "_batching", "_active_set")],
)
def test_primitives_at_the_other_vector_width(module, tmp_path):
    """A process has one width, and this one runs `module` at `LANES`."""
    options = "-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'pytest'}"
    process = start_python("-m", "pytest", TESTS / module, *options, JAXOLS_LANES=OTHER_LANES)
    assert " passed" in read_output(process)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_failed_scratch_allocation_raises_an_error_and_later_fits_work():
    message = run_scenario("fit_under_memory_limit")
    assert message is not None
    assert "RESOURCE_EXHAUSTED" in message and "scratch memory" in message
