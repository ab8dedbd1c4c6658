"""The cache of the kernels' machine code, and when Numba is imported."""

import shutil
from pathlib import Path

import pytest
from subprocesses import read_result, run_scenario, start_scenario

import jaxols

pytestmark = pytest.mark.slow

FIT, GRAM = "fit_small_problem", "multiply_small_matrix"


def test_cold_cache_is_filled_by_concurrent_processes_and_then_loaded(tmp_path):
    """A fit needs most of the routines of a Gram matrix, so all three processes write those."""
    processes = [
        start_scenario("list_compilations", name, NUMBA_CACHE_DIR=tmp_path)
        for name in (GRAM, FIT, GRAM)
    ]
    try:
        first, fit, second = map(read_result, processes)
    finally:
        for process in processes:
            process.kill()
    assert fit["compiled"]
    assert first["digests"] == second["digests"]
    assert any(tmp_path.rglob("*.nbc"))

    warm = run_scenario("list_compilations", FIT, GRAM, NUMBA_CACHE_DIR=tmp_path)
    assert warm["digests"] == fit["digests"] + first["digests"]
    assert warm["compiled"] == []


def test_kernels_run_where_no_cache_directory_is_writable(tmp_path):
    """Root ignores permissions, but cannot create a directory where there is a regular file."""
    package, regular_file = tmp_path / "jaxols", tmp_path / "file"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(jaxols.__file__).parent, package, ignore=ignore)
    for path in [regular_file, *(a.parent / "__pycache__" for a in package.rglob("__init__.py"))]:
        path.touch()
    paths = set(tmp_path.rglob("*"))
    variables = dict.fromkeys(("NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"), regular_file / "cache")
    result = run_scenario("list_compilations", GRAM, PYTHONPATH=tmp_path, **variables)
    assert Path(result["package"]).parent == package
    assert result["compiled"]
    assert set(tmp_path.rglob("*")) == paths


def test_numba_is_imported_only_to_lower_for_a_cpu():
    is_imported = run_scenario("record_numba_imports")
    assert [step for step, flag in is_imported.items() if flag] == ["lower for a CPU"]
