import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxols

pytestmark = pytest.mark.slow

x, y = np.arange(5.0), np.array([1.0, 3, 2, 5, 4])


def split_into_chunks(*arrays):
    return [tuple(a[rows] for a in arrays) for rows in (slice(2), slice(0), slice(2, 5))]


@pytest.mark.parametrize("offset", [0, 10_000])
@pytest.mark.parametrize(("ridge", "slope", "intercept"), [(0.0, 0.8, 1.4), (10.0, 0.4, 2.2)])
def test_chunks_give_the_fit_of_all_their_rows(offset, ridge, slope, intercept):
    fit = jaxols.fit_stream(iter(split_into_chunks(x + offset, y)), ridge=ridge)
    assert_allclose([fit.coef[0], fit.intercept], [slope, intercept - slope * offset], rtol=1e-6)


def test_lists_integers_and_missing_rows_mix_in_one_stream():
    chunks = [([], []), ([0, 1], [1, 3]), ([2.0, 3, 4], [None, 5, 4], [False, True, True])]
    fit = jaxols.fit_stream(chunks, ridge=0.0)
    assert_allclose([fit.coef[0], fit.intercept], [0.8, 1.65], rtol=1e-6)


def test_timestamps_that_arrive_one_at_a_time_are_refused_and_not_fitted_wrongly():
    rows = [(x[i : i + 1] + 1.7e9, y[i : i + 1]) for i in range(5)]
    with pytest.raises(ValueError, match=r"Column 0 of X .* Subtract an offset"):
        jaxols.fit_stream(rows, ridge=0.0)


def generate_chunks(rng, chunks, on_device=False):
    """Yield drifting chunks of many lengths from one buffer, with `y = X @ (1, ..., 8) + 3`."""
    buffer, noise = np.empty((50_000, 8), np.float32), rng.normal(size=(50_000, 8))
    for i in range(chunks):
        X = buffer[: 4096 if on_device else rng.integers(50_000) * (i % 7 > 0)]
        X[:] = np.round(16 * noise[: len(X)]) + i
        yield (jnp.array if on_device else np.asarray)(X), X @ np.arange(1, 9, dtype="float32") + 3


def test_a_long_stream_takes_constant_memory_and_compiles_nothing_for_new_lengths(rng, caplog):
    jaxols.fit_stream(generate_chunks(rng, 60))
    tracemalloc.start()
    with jax.log_compiles():
        fit = jaxols.fit_stream(generate_chunks(rng, 400))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "Compiling" not in caplog.text and peak_bytes < 90e6
    assert_allclose(np.append(fit.coef, fit.intercept), [*range(1, 9), 3], rtol=1e-5)


def test_chunks_on_the_device_are_checked_too(rng):
    assert_allclose(jaxols.fit_stream(generate_chunks(rng, 50, True)).coef, range(1, 9), rtol=1e-5)
    chunks = [jax.block_until_ready(chunk) for chunk in generate_chunks(rng, 3, on_device=True)]
    assert_allclose(jaxols.fit_stream(chunks).coef, range(1, 9), rtol=1e-5)
    chunks[1][1][9] = np.nan
    with pytest.raises(ValueError, match=r"chunk 1: y\[9\] is nan"):
        jaxols.fit_stream(chunks)


@pytest.mark.parametrize(
    ("chunk", "error", "message"),
    [
        (([1.0, np.inf], [1.0, 2.0]), ValueError, r"X\[1\] is inf"),
        (([1.0], [1.0], [-1.0]), ValueError, r"weights\[0\] is -1"),
        (([1.0, 2.0], [1.0]), ValueError, r"y must have shape \(2,\)"),
        (([[1.0, 2.0]], [1.0]), ValueError, r"X has shape \(1, 2\)"),
        ((["a"], [1.0]), TypeError, "X.* not a number"),
        (([1j], [1.0]), TypeError, "the rows are complex64"),
        (x, TypeError, r"a chunk must be \(X, y\)"),
    ],
)
def test_a_bad_chunk_raises_with_its_index(chunk, error, message):
    with pytest.raises(error, match=f"In chunk 3: {message}"):
        jaxols.fit_stream([*split_into_chunks(x, y), chunk, (x, y)])


def test_a_stream_with_no_chunks_is_an_error():
    with pytest.raises(ValueError, match="chunks yielded nothing"):
        jaxols.fit_stream(iter([]))


@pytest.mark.parametrize("progress", [None, False, True])
def test_a_progress_bar_is_shown_off_a_terminal_only_on_request(capsys, progress):
    jaxols.fit_stream(split_into_chunks(x, y), ridge=0.0, progress=progress)
    assert ("3/3" in capsys.readouterr().err) == bool(progress)
