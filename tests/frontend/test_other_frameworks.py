"""Whole calls on CuPy's and JAX's arrays."""

import numpy as np
import pytest

import gemmery

pytestmark = pytest.mark.gpu
X, W, BIAS = (np.random.default_rng(0).integers(-3, 4, shape).astype(np.float16) for shape in ((48, 64), (80, 64), 80))
EXPECTED = np.maximum(X.astype(np.float64) @ W.T + BIAS, 0)


def test_cupy_arrays_come_back_in_kind_on_the_current_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x, w, bias = map(cupy.asarray, (X, W, BIAS))
        result = gemmery.gemm(x, w.T, epilogue="bias_relu", operands={"bias": bias})
        assert isinstance(result, cupy.ndarray)
        np.testing.assert_array_equal(result.get(), EXPECTED)


def test_jax_arrays_come_back_in_kind(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the GPU's memory
    jax = pytest.importorskip("jax")
    x, w, bias = map(jax.numpy.asarray, (X, W, BIAS))
    result = gemmery.gemm(x, w.T, epilogue="bias_relu", operands={"bias": bias})
    assert isinstance(result, jax.Array)
    np.testing.assert_array_equal(np.asarray(result), EXPECTED)
