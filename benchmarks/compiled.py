"""What each function compiles to on an H100: `python -m benchmarks.compiled`.

Nothing runs, so no card is needed. Set `JAX_PLATFORMS=cpu` where there is none. The counts include
the Triton kernels if `jaxols[cuda]` is installed.
"""

import functools
import math
import os

os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
os.environ["EQX_ON_ERROR"] = "nan"  # Or the gradient of lineax calls back, which needs a card.

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxols
from jaxols._ops.gpu import support

from . import fits, h100


def _make_robust_inference(cov):
    return lambda X, y: jaxols.infer(X, y, cov=cov(y))


def _bind_solver(solver):
    return functools.partial(jaxols.fit, solver=solver)


def _to_labels(y):
    return y.astype(int)


TALL, LONG = (1_000_000, 32), (10_000_000, 8)
PLAIN = [(1000, 8), (50_000_000, 32), (1_000_000, 32, 4), (2048, 512, 32)]
# By name, the function of `X` and `y`, and the shape of `X`.
WORK = {
    **{
        f"`fit`, {fits.format_shape(shape)}": (
            fits.use_highest_precision(jaxols.fit, len(shape) > 2),
            shape,
        )
        for shape in [*PLAIN, (262_144, 1024), (512, 65_536)]
    },
    "`infer`": (jaxols.infer, LONG),
    "`infer`, `HC(3)`": (_make_robust_inference(lambda _: jaxols.HC(3)), LONG),
    "`infer`, `Cluster`": (_make_robust_inference(lambda y: jaxols.Cluster(_to_labels(y))), LONG),
    "`infer`, `NeweyWest(5)`": (_make_robust_inference(lambda _: jaxols.NeweyWest(5)), LONG),
    "`rolling`, window 250": (functools.partial(jaxols.rolling, window=250), (1_000_000, 4)),
    "`grouped`, 1,000 groups": (
        lambda X, y: jaxols.grouped(X, y, _to_labels(y), 1000),
        (1_000_000, 4),
    ),
    "`Moments.of`, then `fit`": (lambda X, y: jaxols.Moments.of(X, y).fit(), TALL),
    "`lstsq`": (jaxols.lstsq, TALL),
    "`ridge_path`, 7 ridges": (
        lambda X, y: jaxols.ridge_path(X, y, np.geomspace(1e-3, 1e3, 7)).cv_error,
        TALL,
    ),
    "`ridge_path`, 7 ridges, 4 folds": (
        lambda X, y: jaxols.ridge_path(X, y, np.geomspace(1e-3, 1e3, 7), folds=4).cv_error,
        TALL,
    ),
    "A lasso": (functools.partial(jaxols.fit, lasso=1.0), TALL),
    "`lasso_path`": (lambda X, y: jaxols.lasso_path(X, y).coef, TALL),
    "`fit_kernel`": (functools.partial(jaxols.fit_kernel, ridge=1.0), (4096, 4096)),
    "`kernel_path`, 7 ridges": (
        lambda K, y: jaxols.kernel_path(K, y, np.geomspace(1e-3, 1e3, 7)).cv_error,
        (4096, 4096),
    ),
    "`GradientDescent`": (_bind_solver(jaxols.GradientDescent()), TALL),
    "`ConjugateGradient`": (_bind_solver(jaxols.ConjugateGradient()), TALL),
    "`SGD`, 2 epochs in batches of 65,536": (
        _bind_solver(jaxols.SGD(optax.sgd(0.1), jax.random.key(0), 65_536, 2)),
        TALL,
    ),
    "`descent_path`, 20 steps": (functools.partial(jaxols.descent_path, steps=20), TALL),
    "`squared_error`": (lambda X, y: jaxols.squared_error(X[0], X, y), TALL),
}
PEERS = {
    fits.NORMAL_EQUATIONS: fits.solve_normal_equations,
    fits.JNP: jnp.linalg.lstsq,
    fits.QR: fits.solve_by_qr,
}


def figures(function, shape):
    """Kernels, waits, and then traffic and scratch memory in sizes of `X`."""
    counts, size = h100.count_launches(function, shape, shape[:-1]), 4 * math.prod(shape)
    return counts.kernels, counts.waits, counts.traffic / size, counts.scratch / size


def _differentiate(function):
    def total(X, y):
        result = function(X, y)
        return jnp.nansum(getattr(result, "stderr", jax.tree.leaves(result)[0]))

    return jax.grad(total, (0, 1))


def _format_cells(function, shape):
    """Return the table cells of `function`, followed by those of its gradient."""
    template = "{:,} | {} | {:.1f} | {:.2f}"
    variants = function, _differentiate(function)
    return " | ".join(template.format(*figures(variant, shape)) for variant in variants)


def generate_lines():
    headers = "Kernels | Waits | Traffic | Scratch"
    yield f"| Work | {headers} | Its gradient: {headers.lower()} |\n|---|" + "--:|" * 8
    for name, (function, shape) in WORK.items():
        name = name if name.startswith("`fit`") else f"{name}, {fits.format_shape(shape)}"
        yield f"| {name} | {_format_cells(function, shape)} |"
    yield f"\n| Peer | Work | {headers} | Its gradient: {headers.lower()} |\n|---|---|" + "--:|" * 8
    for name, solve in PEERS.items():
        for shape in PLAIN:
            function = fits.use_highest_precision(solve, len(shape) > 2)
            yield f"| {name} | {fits.format_shape(shape)} | {_format_cells(function, shape)} |"


def assume_h100():
    """With no card present, jaxols would take no Triton kernel."""
    support.get_compute_capability = lambda: 90


def main():
    assume_h100()
    for line in generate_lines():
        print(line, flush=True)


if __name__ == "__main__":
    main()
