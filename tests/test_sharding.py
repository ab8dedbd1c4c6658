import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

TESTS = Path(__file__).parent


@pytest.fixture(scope="module")
def simulated():
    """The results of `sharded_fits.py`, from a new process: JAX fixes the device count at start."""
    command = [sys.executable, TESTS / "sharded_fits.py"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return json.loads(subprocess.check_output(command, env=environment, timeout=560))


def test_sharded_fits_are_right_and_exchange_only_summaries(simulated):
    gradients = {"gradient, Auto", "gradient, Explicit"}
    assert set(simulated) == {"rows", "targets", "batch", "merge_across", "shard_map", *gradients}
    for name, result in simulated.items():
        assert result["error"] < (1e-9 if name in gradients else 1e-5), name
        assert result["traffic"] <= 64, name
    assert all(simulated[name]["sharded"] for name in ("batch", *gradients))


def test_two_processes_fit_their_rows_together():
    example = runpy.run_path(str(TESTS.parent / "examples" / "multi_host.py"))
    if not example["stays_on_loopback"]():
        pytest.skip("the host name does not resolve to a loopback address")
    assert example["run_locally"](str(TESTS / "sharded_process.py")) == [0, 0]
