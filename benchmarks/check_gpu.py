"""Checks a card: `python -m benchmarks.check_gpu [--save FILE]`.

It runs the accuracy tests with the Triton kernels, then the GPU benchmark, and prints its table.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = ["tests/test_gpu_kernels.py", "tests/test_contract.py"]
_MAX_WORKERS = 12  # Each has a CUDA context of its own.
# In a child process, so that this one holds no memory on the card.
_REQUIRE_KERNELS = """
from jaxols._ops.gpu.support import are_kernels_available
if not are_kernels_available():
    raise SystemExit("The check needs jaxols[cuda] and a GPU of compute capability 8.0 or more.")
"""


def run_python(*arguments):
    """Exit with the child's status if it fails."""
    if status := subprocess.call([sys.executable, *map(str, arguments)], cwd=ROOT):
        sys.exit(status)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, help="write the benchmark's figures to this JSON file")
    parser.add_argument("--tests-only", action="store_true", help="skip the benchmark")
    options = parser.parse_args()
    run_python("-c", _REQUIRE_KERNELS)
    run_python("-m", "pytest", "-q", "-n", min(os.cpu_count(), _MAX_WORKERS), *TESTS)
    if options.tests_only:
        return
    from .publish import build_section  # noqa: PLC0415  It needs the `bench` extra.

    with tempfile.TemporaryDirectory() as directory:
        output_path = (options.save or Path(directory, "gpu.json")).resolve()
        run_python("-m", "benchmarks", "gpu", "--save", output_path)
        print("", *build_section(json.loads(output_path.read_text()))[1], sep="\n\n")


if __name__ == "__main__":
    main()
