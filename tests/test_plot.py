import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxols
from jaxols import plot

plt.switch_backend("agg")

X, Y = np.arange(5.0), np.array([1.0, 3, 2, 5, 4])
PLOT_FUNCTIONS = [plot.fit, plot.residuals, plot.projection, plot.descent, plot.ridge_path]
KINDS = ["fitted", "quantiles", "scale", "leverage"]


@pytest.fixture(autouse=True)
def rendered():
    """After each test, render every open figure and close it."""
    yield
    try:
        for number in plt.get_fignums():
            plt.figure(number).canvas.draw()
    finally:
        plt.close("all")


def labelled(ax, label):
    return next(artist for artist in ax.get_children() if artist.get_label() == label)


@pytest.mark.parametrize("picture", PLOT_FUNCTIONS)
def test_draws_on_the_axes_it_is_given_and_returns_them(picture):
    ax = plt.figure().add_subplot(projection="3d" if picture is plot.projection else None)
    assert picture(X, Y, ax=ax) is ax
    assert ax.has_data() and len(plt.get_fignums()) == 1


def test_the_line_and_band_are_those_of_the_rows_with_a_weight():
    ax = plot.fit([*X, 9], [*Y, np.nan], weights=[1] * 5 + [0], level=0.9)
    x, y = labelled(ax, "y = 0.8 x + 1.4").get_data()
    assert_allclose([x[0], x[-1], y[0], y[-1]], [0, 4, 1.4, 4.6])
    outline = labelled(ax, "90% band").get_paths()[0].vertices
    expected = sm.OLS(Y, sm.add_constant(X)).fit().get_prediction([1, 0]).conf_int(alpha=0.1)
    assert_allclose(np.unique(outline[outline[:, 0] == 0, 1]), expected[0])
    assert_allclose(np.array(labelled(ax, "residuals").get_segments())[:, 1, 1], 1.4 + 0.8 * X)


def test_labels_come_from_series_names_and_are_escaped():
    ax = plot.fit(pd.Series(X + 1.7e9, name="$_$"), pd.Series(Y, name="_pay"))
    assert ax.get_ylabel() == "_pay"
    assert ax.get_legend().get_texts()[0].get_text().startswith(r"_pay = 0.8 \$_\$ - ")


@pytest.mark.parametrize("kind", KINDS)
def test_diagnostics_match_statsmodels(rng, kind):
    x, y, weights = rng.normal(size=30), rng.normal(size=30), rng.uniform(1, 3, 30)
    sqrt_weights = np.sqrt(weights)
    model = sm.OLS(y * sqrt_weights, sm.add_constant(x) * sqrt_weights[:, None]).fit()
    influence, fitted = model.get_influence(), model.fittedvalues / sqrt_weights
    standardised = influence.resid_studentized_internal
    normal_quantiles = sm.ProbPlot(standardised, a=0.5).theoretical_quantiles
    expected = {
        "fitted": (fitted, model.resid),
        "quantiles": (normal_quantiles, np.sort(standardised)),
        "scale": (fitted, np.abs(standardised) ** 0.5),
        "leverage": (influence.hat_matrix_diag, standardised),
    }
    ax = plot.residuals(x, y, kind, weights=weights)
    assert_allclose(ax.collections[0].get_offsets().T, expected[kind])
    if kind == "leverage":
        influential_rows = np.argsort(influence.cooks_distance[0])[-3:]
        assert {text.get_text() for text in ax.texts} == set(map(str, influential_rows))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("y", [2 * X + 1, 0 * X], ids=["exact", "zero"])
def test_a_perfect_fit_can_be_drawn(y):
    for picture in PLOT_FUNCTIONS:
        picture(X, y)
    for kind in KINDS:
        plot.residuals(X, y, kind)


def test_many_points_become_a_density_that_keeps_an_outlier(rng):
    x, y = rng.normal(size=(2, 20_000))
    y[7] = 50
    counts = plot.fit(x, y).collections[0].get_array()
    assert counts.sum() == len(x) and counts[-1].sum() == 1
    quantiles = plot.residuals(x, y, "quantiles").collections[0].get_offsets()
    assert len(quantiles) < 2000 and quantiles[:, 1].max() > 40


def test_the_projection_keeps_the_angle_between_y_and_the_plane(rng):
    columns, y = rng.normal(size=(7, 2)) * [1, 1e6], rng.normal(size=7)
    start, end = np.transpose(labelled(plot.projection(columns, y), "residual").get_data_3d())
    rss = np.linalg.lstsq(columns, y)[1][0]
    assert_allclose(end - start, [0, 0, np.sqrt(rss / (y @ y))])
    assert start[2] == 0 and np.linalg.norm(end) == pytest.approx(1)


def test_descent_draws_the_textbook_steps_the_optimum_and_the_losses():
    ax = plot.descent(X, Y, step_size=0.01)
    steps = labelled(ax, "gradient descent").get_xydata()
    assert_allclose(steps[:2], [[0, 0], [0.02 * Y.sum(), 0.02 * X @ Y]])
    assert_allclose(labelled(ax, "closed form").get_xydata(), [[1.4, 0.8]])
    losses = ((Y - steps[:, :1] - steps[:, 1:] * X) ** 2).sum(1)
    assert_allclose(ax.child_axes[0].lines[0].get_ydata(), losses - 3.6)
    contours = ax.collections[0]
    intercept, slope = contours.get_paths()[5].vertices[0]
    excess_loss = ((Y - intercept - slope * X) ** 2).sum() - 3.6
    assert excess_loss == pytest.approx(contours.levels[5], rel=1e-3)


def test_a_diverging_descent_stays_in_view():
    with pytest.warns(jaxols.FitWarning, match="diverged"):
        ax = plot.descent(X, Y, step_size=0.04)
    assert np.abs(ax.get_ylim()).max() < 50


def test_the_ridge_path_is_sorted_and_marks_the_best_penalty():
    for ax in (
        plot.ridge_path(X, Y, [10, 0, 1]),
        plot.ridge_path(jaxols.ridge_path(X, Y, [10, 0, 1])),
    ):
        assert_allclose(ax.lines[1].get_xydata(), [[0, 0.8], [1, 8 / 11], [10, 0.4]], rtol=1e-5)
        twin_ax = ax.figure.axes[1]
        errors = labelled(twin_ax, "held-out error").get_ydata()
        assert_allclose(errors, [1.8114796, 1.6967147, 2.1018333], rtol=1e-5)
        assert labelled(twin_ax, "best: 1").get_xdata()[0] == 1


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.fit(np.c_[X, X], Y), "x must be one column"),
        (lambda: plot.fit(X, Y[:4]), r"y has shape \(4,\)"),
        (lambda: plot.fit(X, np.c_[Y, Y]), "this draws one target"),
        (lambda: plot.fit(X, [1, 2, np.nan, 4, 5]), r"y\[2\] is nan"),
        (lambda: plot.fit(list("abcde"), Y), "X must hold numbers"),
        (lambda: plot.fit([], []), "no rows"),
        (lambda: plot.residuals(X, Y, "qq"), "kind must be one of"),
        (lambda: plot.projection(np.c_[X, 2 * X], Y), "span no plane"),
        (lambda: plot.projection(X, Y, ax=plt.gca()), "three-dimensional"),
        (lambda: plot.descent(np.c_[X, X], Y), "needs two parameters"),
    ],
)
def test_what_cannot_be_drawn_is_refused(draw, message):
    with pytest.raises((ValueError, TypeError), match=message):
        draw()


def test_the_lasso_path_is_sorted_and_has_an_error_only_with_folds():
    ax = plot.lasso_path(X, Y, [20, 0, 8])
    assert_allclose(ax.lines[1].get_xydata(), [[0, 0.8], [8, 0.4], [20, 0]], rtol=1e-12)
    assert len(ax.figure.axes) == 1
    twin_ax = plot.lasso_path(jaxols.lasso_path(X, Y, [20, 1], folds=5)).figure.axes[1]
    assert labelled(twin_ax, "best: 1").get_xdata()[0] == 1
