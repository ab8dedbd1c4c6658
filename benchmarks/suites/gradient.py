"""The value and the gradient, in `X` and `y`, of the coefficients' sum of squares."""

import functools

import jax
import numpy as np

import jaxols

from .. import fits
from ..harness import JAXOLS, Case, prepare_jitted


def make_data(shape, dtype):
    arrays = fits.make_data(shape, dtype)
    X, coef = arrays["X"] - arrays["X"].mean(-2, float, keepdims=True), arrays["expected"]
    return arrays | {"expected": 2 * X @ np.linalg.solve(X.mT @ X, coef)}


def prepare_gradient(solve, batched):
    def run(X, y):
        def loss(X, y):
            return (fits.use_highest_precision(solve, batched)(X, y) ** 2).sum()

        value, (in_X, in_y) = jax.value_and_grad(loss, (0, 1))(X, y)
        return in_y, in_X, value

    return prepare_jitted(run)


def prepare_torch(X, y):
    torch = fits.import_lazily("torch")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    X, y = (torch.from_numpy(a).to(device).requires_grad_() for a in (X, y[..., None]))

    def run():
        loss = torch.linalg.lstsq(X, y, driver="gels").solution[..., :-1, :].square().sum()
        return torch.autograd.grad(loss, (y, X))[0].cpu()

    return run


def make_case(shape):
    batched = len(shape) > 2
    return Case(
        f"{fits.format_title(shape)}, value and gradient",
        "float32",
        functools.partial(make_data, shape, "float32"),
        {
            JAXOLS: prepare_gradient(lambda X, y: jaxols.fit(X, y).coef, batched),
            fits.QR: fits.add_ones_column(
                prepare_gradient(lambda X, y: fits.solve_by_qr(X, y)[:-1], batched)
            ),
        }
        # torch's gradient of one tall fit forms an n by n matrix.
        | ({fits.TORCH: fits.add_ones_column(prepare_torch)} if batched else {}),
    )


CASES = [make_case((300_007, 37)), make_case((8191, 40, 20))]
