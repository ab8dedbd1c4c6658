"""Every public name works with x64 off, which is how most programs run."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxols

x, y = [0, 1, 2, 3, 4], [1, 3, 2, 5, 4]
STDERR, T_975 = 0.12**0.5, 3.182446305


def slope(solver):
    return jaxols.fit(x, y, solver=solver).coef[0]


def stderr(cov):
    return jaxols.infer(x, y, cov=cov).stderr[1]


def count_warnings():
    with pytest.warns(jaxols.FitWarning) as caught:
        slope(jaxols.GradientDescent(step_size=1.0))
    return len(caught)


def evaluate_inference_members():
    result = jaxols.infer(x, y)
    half_widths = (
        np.diff(interval)[..., 0] / 2 / T_975
        for interval in (
            result.conf_int()[1],
            result.mean_interval(x)[2],
            result.predict_interval(x)[2],
        )
    )
    influence = result.leverage(x)[0], result.cooks_distance(x, y)[2]
    return *half_widths, *influence, result.covariance[1, 1], result.bic - result.aic


def evaluate_moments_members():
    moments = jaxols.Moments.of(x, y)
    moments = moments.decay(0.5).merge(moments)
    return moments.fit().coef[0], moments.gram()[0, 0], moments.count, moments.weight


def evaluate_fit_members():
    fit = jaxols.fit(x, y).check()
    return fit.predict(5), fit.residuals(x, y)[0], fit.orthogonality(x, y)[0] + 1


CALLS = {
    "fit": (lambda: jaxols.fit(x, y).coef, 0.8),
    "Fit": (evaluate_fit_members, [5.4, -0.4, 1]),
    "Status": (lambda: jaxols.fit(x, y).status == jaxols.Status.OK, True),
    "FitWarning": (count_warnings, 1),
    "lstsq": (lambda: jaxols.lstsq(np.c_[x], y)[3], 30**0.5),
    "squared_error": (lambda: jaxols.squared_error([0.8], x, y, intercept=1.4), 3.6),
    "NormalEquations": (lambda: slope(jaxols.NormalEquations(rtol=0)), 0.8),
    "QR": (lambda: slope(jaxols.QR()), 0.8),
    "SVD": (lambda: slope(jaxols.SVD()), 0.8),
    "GradientDescent": (lambda: slope(jaxols.GradientDescent()), 0.8),
    "ConjugateGradient": (lambda: slope(jaxols.ConjugateGradient()), 0.8),
    "SGD": (lambda: slope(jaxols.SGD(optax.sgd(0.1), jax.random.key(0))), 0.8),
    "descent_path": (lambda: jaxols.descent_path(x, y, 1, step_size=0.01).coef[1], 0.76),
    "DescentPath": (lambda: jaxols.descent_path(x, y, 1, step_size=0.01).loss[0], 55),
    "infer": (lambda: jaxols.infer(x, y).pvalues[1], 0.104088),
    "Inference": (
        evaluate_inference_members,
        [STDERR, 0.24**0.5, 1.2, 0.6, 25 / 192, 0.12, 2 * np.log(5) - 4],
    ),
    "WaldTest": (lambda: jaxols.infer(x, y).wald([0, 1]).fvalue, 16 / 3),
    "Report": (lambda: "0.34641" in str(jaxols.infer(x, y).summary()), True),
    "Classical": (lambda: stderr(jaxols.Classical()), STDERR),
    "HC": (lambda: stderr(jaxols.HC(0)), 0.0416**0.5),
    "Cluster": (lambda: stderr(jaxols.Cluster([0, 0, 1, 1, 2])), 0.24),
    "NeweyWest": (lambda: stderr(jaxols.NeweyWest(0, small_sample=False)), 0.0416**0.5),
    "ridge_path": (lambda: jaxols.ridge_path(x, y, [0, 1], folds=5).cv_error[0], 1.8114796),
    "lasso_path": (lambda: jaxols.lasso_path(x, y, [20, 8]).coef[1, 0], 0.4),
    "LassoPath": (lambda: jaxols.lasso_path(x, y, [20, 1], folds=5).best().intercept, 1.5),
    "fit_kernel": (lambda: jaxols.fit_kernel(np.outer(x, x), y, ridge=10).intercept, 2.2),
    "kernel_path": (lambda: jaxols.kernel_path(np.outer(x, x), y, [1]).cv_error[0], 1.6967147),
    "RidgePath": (lambda: jaxols.ridge_path(x, y, [0, 1]).check().intercept[0], 1.4),
    "Moments": (evaluate_moments_members, [0.8, 15, 10, 7.5]),
    "fit_stream": (lambda: jaxols.fit_stream([(x, y)]).coef, 0.8),
    "rolling": (lambda: jaxols.rolling(x, y, 5).coef[-1], 0.8),
    "grouped": (lambda: jaxols.grouped(x, y, [0] * 5).coef, 0.8),
}


@pytest.mark.parametrize("name", jaxols.__all__)
def test_a_public_name_gives_its_known_value(name):
    call, expected = CALLS[name]
    assert not jax.config.jax_enable_x64
    assert_allclose(np.asarray(call(), float), expected, rtol=1e-5)
