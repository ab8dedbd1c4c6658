"""Results go through `jax.export` and Orbax, and sizes that cannot work are refused."""

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from programs import make_spec

import jaxols

pytestmark = pytest.mark.slow

x, y = np.float32([0, 1, 2, 3, 4]), np.float32([1, 3, 2, 5, 4])


def compute_all_results(x, y):
    inference = jaxols.infer(x, y, cov=jaxols.HC(0))
    path, descent = jaxols.ridge_path(x, y, [0, 1, 10]), jaxols.descent_path(x, y, 3)
    return inference, inference.f_test, path, descent, jaxols.Moments.of(x, y[:, None])


def test_every_result_is_exported_for_a_cpu_and_a_gpu():
    exported = jax.export.export(jax.jit(compute_all_results), platforms=["cpu", "cuda"])(x, y)
    restored = jax.export.deserialize(exported.serialize())
    assert restored.out_tree == exported.out_tree
    assert "hybrid" not in restored.mlir_module() and "callback" not in restored.mlir_module()
    inference, test, path, descent, moments = restored.call(x, y)
    assert_allclose([inference.fit.coef[0], inference.stderr[1]], [0.8, 0.2039608], rtol=1e-6)
    assert_allclose(test.fvalue, (0.8 / 0.2039608) ** 2, rtol=1e-5)
    assert_allclose(path.cv_error, [1.811, 1.697, 2.102], atol=1e-3)
    assert descent.loss[0] == 55 and (moments.count, moments.targets) == (5, (1,))


def test_the_labels_of_an_argument_are_exported():
    fit = jaxols.fit(pd.DataFrame({"x": x}), y)
    restored = jax.export.deserialize(jax.export.export(jax.jit(lambda a: a))(fit).serialize())
    assert_allclose(restored.call(fit).predict(pd.DataFrame({"x": [10.0]})), [9.4], rtol=1e-6)


@pytest.mark.parametrize("sizes", ["n, 3", "60, p", "b, 60, 3"])
def test_a_symbolic_size_is_refused_with_a_remedy(sizes):
    shape = jax.export.symbolic_shape(sizes)
    fit = jax.jit(jax.vmap(jaxols.fit) if len(shape) > 2 else jaxols.fit)
    with pytest.raises(TypeError, match=r"symbolic .* Export one function for each size"):
        jax.export.export(fit)(make_spec(*shape), make_spec(*shape[:-1]))


@pytest.mark.parametrize("function", [jaxols.fit, jaxols.infer, jaxols.Moments.of])
def test_a_row_count_beyond_int32_is_refused(function):
    with pytest.raises(ValueError, match=r"2,147,483,649 rows.*fit_stream"):
        jax.eval_shape(function, make_spec(2**31 + 1, 1), make_spec(2**31 + 1))


def test_a_fit_and_moments_round_trip_through_a_checkpoint(tmp_path, dtype):
    X, target = x.astype(dtype), y.astype(dtype)
    state = {"fit": jaxols.fit(X, target), "moments": jaxols.Moments.of(X, target)}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", jax.tree.map(lambda a: 0 * a, state))
    chex.assert_trees_all_equal(restored, state)
    assert_allclose(restored["moments"].fit().coef, [0.8], rtol=1e-6)
    assert_allclose(restored["fit"].predict([10]), [9.4], rtol=1e-6)


def test_lasso_and_kernel_paths_are_exported():
    def compute_paths(x, y):
        return jaxols.lasso_path(x, y, [20, 8]), jaxols.kernel_path(
            x[:, None] * x[None], y, [1, 10]
        )

    exported = jax.export.export(jax.jit(compute_paths), platforms=["cpu", "cuda"])(x, y)
    lasso, kernel = jax.export.deserialize(exported.serialize()).call(x, y)
    assert_allclose(lasso.coef[:, 0], [0, 0.4], rtol=1e-6)
    assert_allclose(kernel.cv_error, [1.6967147, 2.1018333], rtol=1e-5)
