"""The Triton kernels: on a CUDA device if there is one, and otherwise in Triton's interpreter."""

import functools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import test_contract

import jaxols
from jaxols._arrays import double_precision
from jaxols._execution import tuning
from jaxols._linalg.extended import DoubleDouble
from jaxols._ops.cross_products import compute_cross_products
from jaxols._ops.factor import factor_gram
from jaxols._ops.gpu import configs, support
from jaxols._ops.primitive import Operation
from jaxols._ops.records import Rows, Transform
from jaxols._ops.residual_products import compute_residual_products
from jaxols._solvers.direct.attempt import get_tolerances, solve_normal_equations

pytestmark = pytest.mark.slow

jax_triton = pytest.importorskip("jax_triton", reason="jaxols[cuda] is not installed")
triton_interpreter = pytest.importorskip("triton_interpreter")


@pytest.fixture(scope="module", autouse=True)
def launch_log():
    """Route the primitives to their CUDA implementations, and yield the traced kernels' names."""
    names, call = [], jax_triton.triton_call
    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() == "cpu":
            call, select = triton_interpreter.interpret_call, Operation.select_implementation
            patch.setattr(
                Operation, "select_implementation", lambda self, _, *a: select(self, "cuda", *a)
            )
            patch.setattr(support, "get_compute_capability", lambda: 90)
        patch.setattr(support, "has_fast_float64", lambda: True)
        patch.setattr(tuning, "CPU", tuning.GPU)

        def log_call(*operands, **options):
            names.append(options["name"])
            return call(*operands, **options)

        patch.setattr(jax_triton, "triton_call", log_call)
        jax.clear_caches()
        yield names
    jax.clear_caches()


@pytest.fixture
def launches(launch_log):
    launch_log.clear()
    return launch_log


def generate_rows(rng, shape, k=1, dtype="float32", weights=None):
    """`weights` is a dtype or None. Rows of weight zero hold NaN."""
    y_dtype = "float64" if dtype == "float64" else "float32"
    X = rng.normal(size=shape) * rng.lognormal(size=shape[-1]) + 3 * rng.normal(size=shape[-1])
    y = X @ rng.normal(size=(shape[-1], k)) + rng.normal(size=(*shape[:-1], k))
    if weights is not None:
        is_present = rng.random(shape[:-1]) > 0.2
        X[~is_present] = y[~is_present] = np.nan
        weights = (rng.lognormal(size=shape[:-1]) * is_present).astype(weights)
    return Rows(X.astype(jnp.dtype(dtype)), y.astype(y_dtype), weights)


def get_element(tree, index):
    return jax.tree.map(lambda a: np.asarray(a)[index], tree)


def assert_cross_products(rows, actual):
    """Compare one element with sums in extended precision, within the bound that is declared."""
    n, m = len(rows.X), rows.X.shape[1] + 1
    weights = np.ones(n) if rows.weights is None else rows.weights.astype(float)
    columns = np.c_[np.ones(n), rows.X.astype(float), rows.y].astype(np.longdouble)
    columns = (columns - np.r_[0, actual.shift_x, actual.shift_y])[weights != 0]
    expected = columns.T @ (columns * weights[weights != 0, None])
    norms = np.sqrt(expected.diagonal())
    bound = configs.choose_gram_config(1, n, len(norms)).bound_summation_error(n)
    tolerances = bound * np.outer(norms, norms)
    assert (abs(actual.sums.gram - expected[:m, :m]) <= tolerances[:m, :m]).all()
    assert (abs(actual.sums.cross - expected[:m, m:]) <= tolerances[:m, m:]).all()
    assert (abs(actual.sums.squares - expected.diagonal()[m:]) <= tolerances.diagonal()[m:]).all()


def sum_rows(rows):
    return compute_cross_products(rows, None, intercept=True, devices=1)


@pytest.mark.parametrize(
    ("shape", "k", "X_dtype", "weights"),
    [
        ((11, 21, 3), 1, "float32", None),
        ((9, 13, 1), 2, "bfloat16", bool),
        ((1, 601, 8), 1, "float64", "float64"),
        ((2, 1, 2), 1, "float16", None),
        ((3, 41, 20), 1, "float32", "float32"),
        ((2, 19, 9), 1, "float16", None),
        ((1, 531, 32), 3, "bfloat16", bool),
        ((2, 17, 3), 21, "float32", None),
        ((1, 35, 47), 1, "float64", "float64"),
        ((1, 33, 85), 2, "float32", None),
        ((1, 23, 128), 7, "float32", "float32"),
    ],
    ids=str,
)
def test_cross_products_are_within_their_bound(x64, rng, launches, shape, k, X_dtype, weights):
    rows = generate_rows(rng, shape, k, X_dtype, weights)
    actual = jax.vmap(sum_rows)(rows)
    assert launches
    for index in range(shape[0]):
        assert_cross_products(get_element(rows, index), get_element(actual, index))


def test_splits_are_summed_in_groups(x64, rng, monkeypatch):
    monkeypatch.setattr(configs, "_MAX_SUM_LENGTH", 2)
    n, p = 170, 11
    assert configs.choose_gram_config(1, n, p + 2).split_counts == (3, 4)  # One split is empty.
    rows = generate_rows(rng, (n, p))
    assert_cross_products(rows, jax.device_get(sum_rows(rows)))


@pytest.mark.parametrize("p", [2, 10])
def test_nested_batches_may_share_any_operand(x64, rng, launches, p):
    X, y, _ = generate_rows(rng, (2, 19, p))
    weights = rng.lognormal(size=(3, 19)).astype("f4")
    over_weights = jax.vmap(sum_rows, [Rows(None, None, 0)])
    for X_axis, inputs in (0, X), (None, X[0]):
        actual = jax.vmap(over_weights, [Rows(X_axis, 0, None)])(Rows(inputs, y, weights))
        for i, j in np.ndindex(2, 3):
            rows = Rows(X[0 if X_axis is None else i], y[i], weights[j])
            assert_cross_products(rows, get_element(actual, (i, j)))
    assert launches


@pytest.mark.parametrize("p", [2, 10])
def test_invalid_input_affects_only_its_batch_element(rng, p):
    X, y, _ = generate_rows(rng, (9, 19, p))
    X[3, 5, 1], y[5, 0] = np.nan, np.inf
    weights, ridge = np.ones((9, 19), "f4"), np.zeros(9, "f4")
    weights[6, 7], ridge[7], weights[8] = -1, -1, 0

    def fit(X, y, weights, ridge):
        return jaxols.fit(X, y, weights=weights, ridge=ridge)

    actual = jax.vmap(fit)(X, y, weights, ridge)
    is_invalid = np.asarray(actual.status) == jaxols.Status.INVALID_INPUT
    assert [*np.flatnonzero(is_invalid)] == [3, 5, 6, 7]
    assert np.isfinite(np.asarray(actual.coef)[~is_invalid]).all()


to_fractions = np.vectorize(lambda a: Fraction(float(a)), [object])


@pytest.mark.parametrize(
    ("shape", "k", "X_dtype", "weights"),
    [
        ((3, 37, 1), 2, "float64", None),
        ((1, 530, 5), 2, "float64", "float64"),
        ((2, 45, 32), 1, "bfloat16", bool),
        ((1, 12, 70), 1, "float32", "float32"),
    ],
    ids=str,
)
def test_residual_products_have_twice_the_digits(x64, rng, launches, shape, k, X_dtype, weights):
    """At the least-squares solution the products cancel, so float64 sums would have no digits."""
    rows, m = generate_rows(rng, shape, k, X_dtype, weights), shape[2] + 1
    transform = Transform(
        *(rng.normal(size=size) for size in (m - 1, k)),
        *(2.0 ** rng.integers(-3, 3, size) for size in (m - 1, k)),
    )
    unknowns, expected = [], []
    for index in range(shape[0]):
        X, y, row_weights = get_element(rows, index)
        w = np.ones(len(X)) if row_weights is None else row_weights.astype(float)
        X, y, w = (to_fractions(a[w != 0]) for a in (X, y, w[:, None]))
        shift_x, shift_y, scale_x, scale_y = map(to_fractions, transform)
        A, y = np.c_[np.ones(len(X), int), X * scale_x - shift_x], y * scale_y - shift_y
        sqrt_weights = np.sqrt(w.astype(float))
        high = np.linalg.lstsq(sqrt_weights * A.astype(float), sqrt_weights * y.astype(float))[0]
        unknowns.append((high, high * rng.normal(size=high.shape) * 2.0**-55))
        residual = y - A @ sum(map(to_fractions, unknowns[-1]))
        terms = abs(A).T @ (w * (abs(y) + abs(A) @ to_fractions(abs(high))))
        expected.append((A.T @ (w * residual), (w * residual**2).sum(0), terms))

    multiply = functools.partial(compute_residual_products, devices=1)
    z = DoubleDouble(*np.stack(unknowns, 1))
    actual = jax.vmap(multiply, (0, None, 0, None))(rows, transform, z, np.ones(m))
    assert "residual_kernel" in launches
    gradient, squares, terms = (np.stack(a).astype(float) for a in zip(*expected, strict=True))
    assert (abs(actual.gradient - gradient) <= 2.0**-95 * terms + 2.0**-52 * abs(gradient)).all()
    np.testing.assert_allclose(actual.squares, squares, rtol=1e-12)


def assert_trees_close(actual, expected):
    def assert_leaf_close(path, a, b):
        scale = np.abs(b, where=np.isfinite(b), out=np.zeros(np.shape(b))).max()
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-11 * scale, err_msg=str(path))

    to_floats = functools.partial(jax.tree.map, lambda a: np.asarray(a, float))
    jax.tree.map_with_path(assert_leaf_close, to_floats(actual), to_floats(expected))


@pytest.mark.parametrize(("count", "m"), [(2, 1), (33, 7), (2, 19), (1, 70)])
def test_the_factor_matches_the_reference(x64, rng, launches, count, m):
    columns = rng.normal(size=(count, 3 * m, m))
    columns[0, :, m // 2] = 0
    factor = jax.jit(jax.vmap(factor_gram))
    reference = jax.jit(jax.vmap(double_precision()(factor_gram.reference)))
    for has_dependence in False, True:
        columns[-1, :, -1] = columns[-1, :, 0] if has_dependence else columns[-1, :, -1]
        gram = columns.mT @ columns
        noise = 1e-13 * gram.diagonal(0, 1, 2)
        assert_trees_close(factor(gram, noise), reference(gram, noise))
    assert "factor_kernel" in launches


@pytest.mark.parametrize(
    ("shape", "k", "weights", "has_ridge", "intercept"),
    [
        ((35, 17, 3), 1, None, False, True),
        ((33, 29, 4), 3, "float32", True, False),
        ((2, 300, 13), 2, bool, True, True),
        ((3, 31, 8), 1, None, True, True),
        ((1, 99, 33), 1, None, False, False),
        ((1, 150, 66), 2, "float32", True, True),
    ],
    ids=str,
)
def test_the_fused_solve_matches_the_reference(
    x64, rng, launches, shape, k, weights, has_ridge, intercept
):
    rows = generate_rows(rng, shape, k, weights=weights)
    rows.X[0, :, 1] = 7 * intercept  # It is zero after the shift.
    ridge = rng.lognormal(size=shape[::2]) * (np.arange(shape[2]) != 1) if has_ridge else None
    options = dict(intercept=intercept, tolerances=get_tolerances("float32", shape[2]), invert=True)

    def make_batched_solve(function):
        return jax.jit(jax.vmap(lambda a, b: function(a, None, b, None, None, **options)))

    actual = make_batched_solve(solve_normal_equations)(rows, ridge)
    assert "solve_kernel" in launches
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(support, "are_kernels_available", lambda: False)
        expected = make_batched_solve(double_precision()(solve_normal_equations.reference))(
            rows, ridge
        )
    assert (actual.rounding <= expected.rounding).all()
    assert_trees_close(actual._replace(rounding=None), expected._replace(rounding=None))


@pytest.mark.parametrize(
    ("precision", "shape", "weighted"),
    [(np.float32, (30, 5), True), (np.float32, (32, 10), False), (np.float64, (30, 5), True)],
    ids=str,
)
def test_a_batch_keeps_the_contract(rng, launches, monkeypatch, precision, shape, weighted):
    monkeypatch.setattr(test_contract, "DRAWS", 1)
    with jax.enable_x64(precision == np.float64):
        test_contract.test_every_kind_of_data_is_within_the_tolerance_or_twice_qrs_error(
            rng, precision, shape, weighted, batched=True
        )
    assert ("solve_kernel" if precision == np.float32 else "residual_kernel") in launches


def test_the_gradient_of_one_fit_matches_the_closed_form(rng, launches):
    X, y, _ = generate_rows(rng, (50, 11))
    actual = jax.jit(jax.grad(lambda y: jaxols.fit(X, y).coef.sum()))(y[:, 0])
    assert "solve_kernel" in launches
    expected = np.linalg.pinv(X - X.mean(0, float)).sum(0)
    np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a CUDA device with 20 GB")
@pytest.mark.parametrize("shape", [(1, 2**28 + 5, 8), (2**19 + 3, 256, 16)], ids=str)
def test_offsets_beyond_32_bits_reach_the_last_row(x64, shape):
    @jax.jit
    def sum_last_element():
        X = jnp.zeros(shape, jnp.bfloat16).at[-1, -2].set(3)
        y = jnp.zeros((*shape[:2], 1), jnp.float32).at[-1, -2].set(2)
        return jax.vmap(sum_rows)(Rows(X, y, None)).sums.cross[-1, :, 0]

    np.testing.assert_array_equal(sum_last_element(), [2] + [6] * shape[2])
