"""Results do not depend on the number of XLA's threads, or on other Python threads."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from primitive_inputs import Case, assert_identical, make_rows
from subprocesses import run_scenario

import jaxols

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cpus():
    if sys.platform != "linux":
        pytest.skip("needs sched_setaffinity and /proc")
    return sorted(os.sched_getaffinity(0))


@pytest.fixture(scope="module")
def program_cache(tmp_path_factory):
    """The variables with which the processes share XLA's programs."""
    return {
        "JAX_COMPILATION_CACHE_DIR": tmp_path_factory.mktemp("programs"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }


@pytest.fixture(scope="module")
def one_core_digests(cpus, program_cache):
    result = run_scenario("hash_fits", cpus[:1], **program_cache)
    assert result["thread_count"] == 1
    return result["digests"]


def test_fits_have_the_same_bits_on_one_core_and_on_two(cpus, program_cache, one_core_digests):
    if len(cpus) < 2:
        pytest.skip("needs two cores")
    result = run_scenario("hash_fits", cpus[:2], **program_cache)
    assert result == {"digests": one_core_digests, "thread_count": 2}


def test_fits_have_the_same_bits_with_more_threads_than_pieces(
    cpus, program_cache, one_core_digests
):
    """The threads that get no piece of the rows take groups of columns."""
    result = run_scenario("hash_fits", cpus[:2], PJRT_NPROC=13, **program_cache)
    assert result == {"digests": one_core_digests, "thread_count": 13}


def test_eight_python_threads_get_the_results_of_sequential_fits(rng):
    """Each fit is large enough to ask for XLA's threads, which the others keep busy."""
    problems = [make_rows(rng, Case(20_011, 9, 2))[:2] for _ in range(8)]
    for X, _ in problems[::2]:
        X[:, 3] = X[:, 0]
    barrier = threading.Barrier(len(problems), timeout=120)

    def fit_repeatedly(problem):
        barrier.wait()
        return [jax.device_get(jaxols.fit(*problem)) for _ in range(20)]

    with ThreadPoolExecutor(len(problems)) as executor:
        results = list(executor.map(fit_repeatedly, problems))
    for problem, repetitions in zip(problems, results, strict=True):
        expected = jaxols.fit(*problem)
        assert np.asarray(expected.status) == jaxols.Status.OK
        for actual in repetitions:
            assert_identical(actual, expected)
