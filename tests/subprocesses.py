"""Runs a function of `kernel_scenarios.py` in a new process, where a crash is a test failure."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jaxols

TESTS = Path(__file__).parent
TIMEOUT = 560


def start_python(*arguments, **variables):
    """Start Python on a CPU, with the `jaxols` under test and these environment `variables`."""
    paths = [str(Path(jaxols.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    defaults = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    # The first two override the size of XLA's thread pool.
    ignored = "NPROC", "PJRT_NPROC", "PYTEST_ADDOPTS"
    inherited = {name: value for name, value in os.environ.items() if name not in ignored}
    return subprocess.Popen(
        [sys.executable, "-X", "faulthandler", *map(str, arguments)],
        env=inherited | defaults | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def read_output(process):
    """Wait for `process`, assert that it succeeded, and return its standard output."""
    try:
        output, errors = process.communicate(timeout=TIMEOUT)
    finally:
        process.kill()
    assert process.returncode == 0, f"Exit code {process.returncode}\n{output}\n{errors}"
    return output


def start_scenario(name, *arguments, **variables):
    return start_python(TESTS / "kernel_scenarios.py", name, json.dumps(arguments), **variables)


def read_result(process):
    return json.loads(read_output(process).splitlines()[-1])


def run_scenario(name, *arguments, **variables):
    return read_result(start_scenario(name, *arguments, **variables))
