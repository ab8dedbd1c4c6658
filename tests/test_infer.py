import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import jaxols
from jaxols import HC, Classical, Cluster, NeweyWest, Status

pytestmark = pytest.mark.slow

N, P = 40, 4


def draw(rng, dtype=np.float64):
    """Return `(X, y, weights)` with two targets. The shapes are fixed, to share compiled code."""
    X = rng.normal(size=(N, P)) + 2
    y = X @ rng.normal(size=(P, 2)) + rng.normal(size=(N, 2)) * (1 + X[:, :1] ** 2) / 2
    return X.astype(dtype), y.astype(dtype), rng.uniform(0.5, 2, N).astype(dtype)


def peer(X, y, w, **options):
    return sm.WLS(y[:, 1], sm.add_constant(X, has_constant="add"), w).fit(use_t=True, **options)


def compute_exact_hc3(X, y, w):
    """Return HC3 standard errors in rational arithmetic. Rows of leverage one contribute zero."""
    design, y, w = (exact.rational(a) for a in (np.insert(X, 0, 1, axis=1), y, w))
    gram = design.T * w @ design
    inverse = [
        exact.eliminate(gram, unit_vector)[0] for unit_vector in exact.rational(np.eye(len(gram)))
    ]
    influence = np.array(inverse) @ design.T * w
    leverage_complement = 1 - (design * influence.T).sum(1)
    scores = (
        influence
        * (y - design @ (influence @ y))
        / np.where(leverage_complement == 0, 1, leverage_complement)
    )
    return np.array([float(sum(row * row)) ** 0.5 for row in scores])


@pytest.mark.parametrize(
    ("cov", "name"), [(Classical(), "nonrobust"), (HC(2), "HC2"), (HC(3), "HC3")]
)
def test_errors_and_tests_match_statsmodels(rng, x64, cov, name):
    X, y, w = draw(rng)
    result, expected = jaxols.infer(X, y, weights=w, cov=cov), peer(X, y, w, cov_type=name)
    assert_allclose(result.params[:, 1], expected.params, rtol=1e-10)
    assert_allclose(result.stderr[:, 1], expected.bse, rtol=1e-10)
    assert_allclose(result.covariance[1], expected.cov_params(), rtol=1e-10)
    assert_allclose(result.pvalues[:, 1], expected.pvalues, rtol=1e-10)
    assert_allclose(result.fvalue[1], expected.fvalue, rtol=1e-10)
    assert_allclose(result.f_pvalue[1], expected.f_pvalue, rtol=1e-10)


def test_intervals_criteria_and_influence_match_statsmodels(rng, x64):
    X, y, w = draw(rng)
    result, expected = jaxols.infer(X, y, weights=w), peer(X, y, w)
    prediction = expected.get_prediction(sm.add_constant(X), weights=w)
    influence = sm.OLS(expected.model.wendog, expected.model.wexog).fit().get_influence()
    for actual, expected_value in [
        (result.sigma[1], expected.scale**0.5),
        (result.r2_adjusted[1], expected.rsquared_adj),
        (result.aic[1], expected.aic),
        (result.bic[1], expected.bic),
        (result.conf_int(0.9)[:, 1], expected.conf_int(0.1)),
        (result.mean_interval(X)[:, 1], prediction.conf_int()),
        (
            result.predict_interval(X, 0.8, weights=w)[:, 1],
            prediction.conf_int(obs=True, alpha=0.2),
        ),
        (result.leverage(X, w), influence.hat_matrix_diag),
        (result.cooks_distance(X, y, w)[:, 1], influence.cooks_distance[0]),
    ]:
        assert_allclose(actual, expected_value, rtol=1e-9)


def test_wald_ignores_redundant_restrictions_and_refuses_contradictions(rng, x64):
    X, y, w = draw(rng)
    result = jaxols.infer(X, y, weights=w, cov=HC(3))
    R, q = rng.normal(size=(2, P + 1)), np.array([1.0, 2.0])
    expected = peer(X, y, w, cov_type="HC3").f_test((R, q))
    R = np.vstack([R, 0.1 * R[0] + R[1]])
    test = result.wald(R, [1, 2, 2.1])
    assert (test.restrictions, test.dof) == (2, N - P - 1)
    assert_allclose([test.fvalue[1], test.pvalue[1]], [expected.fvalue, expected.pvalue], rtol=1e-9)
    with pytest.raises(ValueError, match="contradict"):
        result.wald(R, [1, 2, 3.0])
    with pytest.raises(ValueError, match=r"R must have shape \(m, 5\).*intercept first"):
        result.wald(np.eye(P))


def test_rows_of_weight_zero_change_no_statistic():
    x, y = np.float32([0, 1, 2, 3, 4, 5, np.nan]), np.float32([1, 3, 2, 5, 4, 100, -100])
    result = jaxols.infer(x, y, weights=np.arange(7) < 5)
    assert (result.nobs, result.dof) == (5, 3)
    assert result.stderr.dtype == np.float32
    actual = result.stderr[1], result.pvalues[1], result.r2_adjusted, result.aic
    assert_allclose(actual, [0.3464102, 0.104088, 0.52, 16.546865], rtol=5e-6)


@pytest.mark.parametrize("kind", ["collinear", "offset", "units", "near exact", "outlier", "dummy"])
def test_float32_errors_keep_five_digits_on_hard_data(rng, kind):
    X, y, w = draw(rng)
    if kind == "collinear":
        X = exact.draw_conditioned_matrix(rng, N, P, 1e5)
    elif kind == "offset":
        X += 1e4
    elif kind == "units":
        X, y = X * [1e-25, 1e-10, 1, 1e5], y * 1e-25
    elif kind == "near exact":
        y = X[:, :2] + 1e-6 * y
    elif kind == "outlier":
        X[0, 0] = 1e4
    else:
        X[:, 0] = np.arange(N) == 7
    X, y, w = (a.astype(np.float32) for a in (X, y, w))
    result = jaxols.infer(X, y, weights=w, cov=HC(3))
    assert_allclose(result.stderr[:, 0], compute_exact_hc3(X, y[:, 0], w), rtol=1e-5)


def test_dependent_columns_are_marked_and_leave_the_rest_unchanged(rng, dtype):
    X, y, w = draw(rng, dtype)
    X[:, 3] = 0.3 * X[:, 1] - 7 * X[:, 2]
    result = jaxols.infer(X, y, weights=w, cov=HC(3))
    expected = peer(*(a.astype(float) for a in (X[:, :3], y, w)), cov_type="HC3")
    assert_array_equal(result.identified, [True, True, False, False, False])
    assert np.isinf(result.stderr[2:]).all()
    assert np.isnan(result.pvalues[2:]).all()
    assert result.dof == N - 4
    assert_allclose(result.stderr[:2, 1], expected.bse[:2], rtol=1e-4)
    assert_allclose(result.fvalue[1], expected.fvalue, rtol=1e-4)


def test_only_identified_combinations_get_intervals_and_tests(rng, x64):
    X, y, w = draw(rng)
    X[:, 1:] = np.eye(3)[np.arange(N) % 3]
    result = jaxols.infer(X, y, weights=w, cov=HC(3))
    expected = peer(X[:, :3], y, w, cov_type="HC3")
    assert_array_equal(result.identified, [False, True, False, False, False])
    assert np.isfinite(result.mean_interval(X)).all()
    assert np.isinf(result.mean_interval(X + 1)).all()
    contrasts = np.array([[0, 0, 1.0, 0, -1], [0, 0, 0, 1, -1], [0, 0, 1, -1, 0]])
    test = result.wald(contrasts, np.zeros(3))
    assert_allclose(test.fvalue[1], expected.f_test(np.eye(4)[2:]).fvalue, rtol=1e-9)
    with pytest.raises(ValueError, match="Row 2 of R is not identified"):
        result.wald(np.vstack([contrasts[:2], np.eye(5)[2]]), np.zeros(3))


def test_a_batch_matches_its_members_and_isolates_the_invalid_ones(rng, x64):
    X, y, w = map(np.stack, zip(*(draw(rng) for _ in range(4)), strict=True))
    X[1, :, 0], y[2, 0], w[3, P + 1 :] = X[1, :, 1], np.nan, 0
    batch = jax.vmap(lambda X, y, w: jaxols.infer(X, y, weights=w))(X, y, w)
    assert_array_equal(batch.status, [0, 0, Status.INVALID_INPUT, Status.INVALID_INPUT])
    assert np.isnan(batch.pvalues[2:]).all()
    for i in range(2):
        element = jaxols.infer(X[i], y[i], weights=w[i])
        assert_allclose(batch.pvalues[i], element.pvalues, rtol=1e-9)
        assert_allclose(batch.fvalue[i], element.fvalue, rtol=1e-9)
        assert_allclose(batch.mean_interval(X)[i], element.mean_interval(X[i]), rtol=1e-9)
    with pytest.raises(ValueError, match="INVALID_INPUT"):
        batch.check()


def test_gradients_match_finite_differences_and_vanish_in_masked_rows(rng, x64):
    X, y, w = draw(rng)
    X[3], w[3] = np.nan, 0

    def compute_loss(X, y, w):
        result = jaxols.infer(X, y, weights=w, cov=HC(3))
        return jnp.sum(result.log_pvalues) + jnp.sum(result.fvalue)

    gradients = jax.jit(jax.grad(compute_loss, (0, 1, 2)))(X, y, w)
    assert not any(np.any(gradient[3]) for gradient in gradients)
    steps = [1e-6 * (rng.normal(size=a.shape).T * (w > 0)).T for a in (X, y, w)]
    loss_plus, loss_minus = (
        compute_loss(X + s * steps[0], y + s * steps[1], w + s * steps[2]) for s in (1, -1)
    )
    assert_allclose(
        sum(map(np.vdot, gradients, steps, strict=True)), (loss_plus - loss_minus) / 2, rtol=1e-6
    )


def test_no_residual_degrees_of_freedom_is_an_error_that_counts_the_rows(rng, x64):
    X, y, w = draw(rng)
    with pytest.raises(ValueError, match=r"no residual degrees of freedom: 5 rows.*5 independent"):
        jaxols.infer(X, y, weights=w * (np.arange(N) < 5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxols.infer([1, 2], [1, 2], cov="HC3"), TypeError, "cov must be"),
        (lambda: jaxols.infer([1, 2], [1, 2], cov=HC), TypeError, "cov must be"),
        (lambda: jaxols.infer([1j, 2], [1, 2]), TypeError, "X is complex"),
        (lambda: jaxols.infer([1, 2], [1, 2], cov=Cluster([1])), ValueError, r"labels.*\(2,\)"),
        (lambda: Cluster([[1, 2]]), ValueError, "labels must have shape"),
        (lambda: Cluster([1, 2], [1]), ValueError, "other_labels has shape"),
        (lambda: HC(4), ValueError, "0, 1, 2 or 3"),
        (lambda: NeweyWest(-1), ValueError, "lags must be"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_constant_target_is_not_significant(rng, x64):
    X, y, w = draw(rng)
    y[:, 0] = 3
    result = jaxols.infer(X, y, weights=w, cov=HC(3))
    assert np.isnan([*result.pvalues[1:, 0], result.f_pvalue[0]]).all()
    assert "exact up to rounding" in str(result.summary())


def test_a_level_in_percent_is_refused(rng, x64):
    X, y, w = draw(rng)
    with pytest.raises(ValueError, match="level must be a number between 0 and 1"):
        jaxols.infer(X, y, weights=w).conf_int(95)


def test_summary_escapes_names_and_reports_dependence_and_unit_leverage(rng, x64):
    X, y, w = draw(rng)
    X[:, 0], X[:, 3] = np.arange(N) == 0, X[:, 2]
    result = jaxols.infer(X, y, weights=w, cov=HC(3))
    summary = result.summary(["<b>", "two\nlines", "left", "right"], ["a & b"])
    text, html = " ".join(str(summary).split()), summary._repr_html_()
    for part in (
        "<b>",
        r"two\nlines",
        "HC3",
        "each other: left, right",
        "leverage of one",
        "a & b",
    ):
        assert part in text
    assert f"intercept {result.params[0, 1]:.5g} {result.stderr[0, 1]:.5g}" in text
    assert "<b>" not in html
    assert "&lt;b&gt;" in html
    assert "a &amp; b" in html
    with pytest.raises(ValueError, match="names must have one entry"):
        result.summary(["a"])


def test_a_variance_that_is_zero_but_for_rounding_gives_no_test(dtype):
    groups = np.repeat([0, 1, 2], 2)
    X, y = np.eye(3, dtype=dtype)[groups, 1:], np.array([0.1, 0.3, 0.2, 0.5, 0.4, 0.9], dtype)
    result = jaxols.infer(X, y, cov=Cluster(groups))
    assert np.isnan([*result.pvalues, result.f_pvalue, result.wald([0, 1, 0]).pvalue]).all()
    assert "zero up to rounding" in " ".join(str(result.summary()).split())
    y[1] = y[0]
    result = jaxols.infer(X, y, cov=HC(0))
    assert np.isnan(result.pvalues[0])
    assert_allclose(result.stderr[1:], np.array([0.15, 0.25]) / 2**0.5, rtol=1e-6)


def test_rounding_error_in_an_exact_fit_is_not_significant(rng, x64):
    X, y, w = draw(rng)
    X = np.round(8 * X)
    y[:, 0] = 1 + 3 * X[:, 0] + X[:, 1]
    result = jaxols.infer(X, y, weights=w)
    assert np.isnan(result.pvalues[3:, 0]).all() and (result.pvalues[:3, 0] < 1e-100).all()
    assert np.isfinite(result.pvalues[:, 1]).all()


def test_influence_measures_require_the_fitted_weights(rng, x64):
    X, y, w = draw(rng)
    result = jaxols.infer(X, y, weights=w)
    for call in (lambda: result.leverage(X), lambda: result.cooks_distance(X, y)):
        with pytest.raises(ValueError, match=r"The fit had weights.*Pass the same weights"):
            call()
