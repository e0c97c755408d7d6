import os
import pickle

import numpy as np
import pytest

from lowp import Accumulator, Dequantize, FixedPoint, FloatScale, Spec, gpu

pytestmark = pytest.mark.usefixtures("device")
F32, F16, I8 = (np.ones((3, 3), dtype) for dtype in (np.float32, np.float16, np.int8))


def through_a_layer(a, b, **options):
    return gpu.prepare(b, **options)(a)


@pytest.mark.parametrize("function", [gpu.matmul, gpu.explain, through_a_layer])
@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (np.ones((3, 3)), F32, {}, TypeError, "a must be float16, float32, int8 or uint8, not float64"),
        (I8, [[1]] * 3, {}, TypeError, "b must be float16, float32, int8 or uint8, not int64"),
        (F16, F32, {}, TypeError, "a is float16 and b is float32"),
        (F32, I8, {}, TypeError, "a is float32 and b is int8"),
        (F32[:, :2], F32, {}, ValueError, "has 2 columns, but b"),
        (F32[0, 0], F32, {}, ValueError, "a must have at least one dimension"),
        (F32, F32, {"alpha": np.inf}, ValueError, "alpha must be finite"),
        (F32, F32, {"alpha": [1, 2]}, ValueError, "alpha must be one number"),
        (F32, F32, {"beta": "1"}, TypeError, "beta must hold real numbers"),
        (F32, F32, {"beta": 2}, ValueError, "beta is 2, but there is no c"),
        (F32, F32, {"beta": 1, "c": F16}, TypeError, "c must be float32, not float16"),
        (F32, F32, {"beta": 1, "c": F32[:2]}, ValueError, r"c must have the result's shape \(3, 3\)"),
        (F32, F32, {"beta": 1, "c": F32[None]}, ValueError, r"c must have the result's shape \(3, 3\)"),
        (F32, F32, {"beta": 1, "c": F32[:, :2]}, ValueError, r"c must have .* \(3, 2\)"),
        (F32, F32, {"a_zero_point": 1}, ValueError, "a_zero_point = 1 is for 8-bit operands"),
        (F32, F32, {"b_zero_point": [0, 1, 0]}, ValueError, "b_zero_point .* is for 8-bit operands"),
        (F32, F32, {"a_zero_point": [[0], [0, 1]]}, ValueError, "a_zero_point must be a rectangular array"),
        (F32, F32, {"bias": F32[0]}, ValueError, r"bias of shape \(3,\) is for 8-bit operands"),
        (F32, F32, {"output": FixedPoint(1, 1)}, ValueError, "output .* is for 8-bit operands"),
        (I8, I8, {"alpha": 2}, ValueError, "alpha = 2 is for float operands"),
        (I8, I8, {"beta": 1}, ValueError, "beta = 1 is for float operands"),
        (I8, I8, {"c": I8}, ValueError, r"c of shape \(3, 3\) is for float operands"),
        (I8, I8, {"a_zero_point": [1, 2]}, ValueError, "a_zero_point must be a scalar or one per row"),
        (I8, I8, {"bias": [1, 2]}, ValueError, "bias must have one value per column"),
        (I8, I8, {"output": "int8"}, TypeError, "output must be an instance"),
        (I8, I8, {"output": FloatScale(0.5)}, ValueError, "output=FloatScale cannot be exact on the GPU"),
        (I8, I8, {"output": Dequantize(0.5)}, ValueError, "output=Dequantize cannot be exact on the GPU"),
    ],
)
def test_bad_arguments_are_named(function, a, b, options, error, message):
    with pytest.raises(error, match=message):
        function(a, b, **options)


def test_the_fix_for_a_dtype_works_on_device_arrays():
    with pytest.raises(TypeError, match="not int32; give the product that made it an 8-bit output"):
        gpu.matmul(gpu.matmul(gpu.array(I8), I8), I8)
    with pytest.raises(TypeError, match=r"cast it with np.asarray\(c, np.float32\)"):
        gpu.matmul(F32, F32, beta=1, c=gpu.array(F16))


def test_prepare_takes_only_a_matrix():
    with pytest.raises(ValueError, match=r"b must be 2-D .* \(1, 3, 3\)"):
        gpu.prepare(F32[None])


def test_only_explain_takes_a_spec():
    with pytest.raises(TypeError, match="only explain takes a Spec"):
        gpu.matmul(Spec((3, 3), np.float32), F32)


def test_explain_needs_no_data_and_compiles_nothing(wgpu_device):
    compiled = len(wgpu_device._pipelines)
    plan = gpu.explain(Spec((2, 2, 99), np.uint8), Spec((99, 7), np.int8), output=Accumulator(np.int64))
    assert (plan.shape, plan.dtype, plan.kernel, plan.dispatches) == ((2, 2, 7), np.int64, "few_rows", 1)
    assert gpu.explain(Spec((17, 9), np.float32), Spec((9, 9), np.float32)).kernel == "tiled"
    assert len(wgpu_device._pipelines) == compiled


def test_the_plan_names_the_requested_back_end():
    plan = gpu.explain(F32, F32)
    assert plan.adapter == gpu.adapters()[0]
    assert plan.backend == (os.environ.get("LOWP_GPU_BACKEND") or gpu.adapters()[0].backend)
    assert str(plan.adapter) in str(plan)
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("LOWP_GPU_BACKEND", "rocm")
    with pytest.raises(ValueError, match=r"LOWP_GPU_BACKEND must be 'cuda', 'vulkan', .* or 'gles', not 'rocm'"):
        gpu.matmul(F32, F32)


def test_a_missing_back_end_is_not_replaced(monkeypatch):
    monkeypatch.delenv("LOWP_GPU_BACKEND", raising=False)
    missing = min({"metal", "dx12"} - {adapter.backend for adapter in gpu.adapters()})
    monkeypatch.setenv("LOWP_GPU_BACKEND", missing)
    assert gpu.adapters() == []
    with pytest.raises(RuntimeError, match=f"no GPU adapter for LOWP_GPU_BACKEND={missing}; unset it"):
        gpu.matmul(F32, F32)
