"""Kernel counts of the common path on an H100. They need XLA's CUDA compiler, but no GPU."""

import importlib.util
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not importlib.util.find_spec("jax_cuda13_plugin"), reason="jax[cuda13] is not installed"
    ),
]

# Upper limits on (kernel launches, host synchronisations, memory traffic in multiples of `X`).
# A launch takes about 5 us and a synchronisation 20 us, so the first two keep the fixed cost of
# `fit` under about 0.5 ms, and that of `infer` and `rolling` under 2 ms, for any row count.
# Without jaxols[cuda], XLA writes a float64 copy of `X` and reads it back, so traffic is at least
# 5.3. A second copy would add 4, so each traffic limit is under the measured value plus 4.
LIMITS = {
    "`fit`, 1,000 x 8": (25, 1, 7),
    "`fit`, 50,000,000 x 32": (100, 1, 5.5),
    "`fit`, 1,000,000 fits of 32 x 4": (60, 1, 18),
    "`fit`, 2,048 fits of 512 x 32": (60, 1, 9),
    "`infer`, `HC(3)`": (200, 2, 25),
    "`infer`, `Cluster`": (200, 2, 32),
    "`infer`, `NeweyWest(5)`": (200, 2, 42),
    "`rolling`, window 250": (
        400,
        2,
        math.inf,
    ),  # Its traffic is that of the summaries, not of `X`.
}
# The Triton kernels read `X` once. A second read would add 1. Tiny fits also write large results.
LIMITS_WITH_KERNELS = {
    "`fit`, 1,000 x 8": (12, 1, 1.5),
    "`fit`, 50,000,000 x 32": (15, 1, 1.3),
    "`fit`, 1,000,000 fits of 32 x 4": (15, 1, 4),
    "`fit`, 2,048 fits of 512 x 32": (15, 1, 1.8),
}
# JAX loads the compiler at startup, and without a GPU only if told to skip its checks.
SCRIPT = """
import json, sys
from benchmarks.compiled import WORK, assume_h100, figures
if sys.argv[1] == "True":
    assume_h100()
print(json.dumps({name: figures(*WORK[name]) for name in sys.argv[2:]}))
"""


def assert_counts_within(limits_by_name, use_kernels):
    output = subprocess.check_output(
        [sys.executable, "-c", SCRIPT, str(use_kernels), *limits_by_name],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        timeout=560,
    )
    counts = json.loads(output)
    for name, limits in limits_by_name.items():
        is_within = (0 < a <= limit for a, limit in zip(counts[name][:3], limits, strict=True))
        assert all(is_within), (name, counts[name])
    assert counts["`fit`, 50,000,000 x 32"][3] < 1 / 4


def test_the_common_path_has_few_launches_and_host_syncs():
    assert_counts_within(LIMITS, use_kernels=False)


@pytest.mark.skipif(not importlib.util.find_spec("jax_triton"), reason="needs jaxols[cuda]")
def test_the_triton_kernels_reduce_memory_traffic():
    assert_counts_within(LIMITS_WITH_KERNELS, use_kernels=True)
