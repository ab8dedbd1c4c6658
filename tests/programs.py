"""Helpers that inspect traced and lowered JAX programs without running them."""

import contextlib
import math
import re

import jax
import numpy as np


def make_spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def lower_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def get_max_tensor_size(text):
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", text))
    return max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)


def get_scratch_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


@contextlib.contextmanager
def assert_no_compilation(caplog):
    caplog.clear()
    with jax.log_compiles():
        yield
    assert [record.message for record in caplog.records if "Compiling" in record.message] == []
