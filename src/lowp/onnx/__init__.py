"""Run quantized ONNX models natively."""

from importlib.util import find_spec as _find_spec

if _find_spec("onnx") is None:
    raise ModuleNotFoundError(
        "lowp.onnx needs the onnx package: run `pip install onnx`, or `pip install '.[onnx]'` in a checkout of lowp",
        name="onnx",
    )

from lowp.onnx._session import Session
from lowp.onnx._stand_in.binding import IOBinding, OrtValue
from lowp.onnx._stand_in.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from lowp.onnx._stand_in.session import InferenceSession

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "OrtValue",
    "RunOptions",
    "Session",
    "SessionOptions",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]
