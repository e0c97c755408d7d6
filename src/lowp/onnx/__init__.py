"""Run quantized ONNX models natively."""

from importlib.util import find_spec as _find_spec

if _find_spec("onnx") is None:
    raise ModuleNotFoundError(
        "lowp.onnx needs the onnx package: run `pip install onnx`, or `pip install '.[onnx]'` in a checkout of lowp",
        name="onnx",
    )

from lowp.onnx._session import Session

__all__ = ["Session"]
