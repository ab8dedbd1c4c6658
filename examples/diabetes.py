"""Fit real data as it was recorded, in float32, and compare with a float64 answer.

The data is from Efron, Hastie, Johnstone and Tibshirani (2004), as scikit-learn ships it.
"""

import numpy as np
from sklearn.datasets import load_diabetes

import jaxols

data = load_diabetes(scaled=False)
X, y = data.data, data.target

closed = jaxols.fit(X, y)
descended = jaxols.fit(X, y, solver=jaxols.GradientDescent())
reference = np.linalg.lstsq(X - X.mean(0), y - y.mean())[0]

print(f"{'':5}{'closed form':>13}{'descent':>13}{'float64':>13}")
for name, *values in zip(data.feature_names, closed.coef, descended.coef, reference, strict=True):
    print(f"{name:5}" + "".join(f"{value:13.5f}" for value in values))
print(f"R² is {closed.r2:.4f}. Descent took {descended.steps} steps.")

assert np.allclose(closed.coef, reference, rtol=1e-4)
