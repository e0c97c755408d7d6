"""Run quantized .tflite models, with the bits of LiteRT's reference kernels."""

from importlib.util import find_spec as _find_spec

if _find_spec("tflite") is None:
    raise ModuleNotFoundError(
        "lowp.tflite needs the tflite package: run `pip install tflite`, "
        "or `pip install '.[tflite]'` in a checkout of lowp",
        name="tflite",
    )

from lowp.tflite._interpreter import Interpreter, OpResolverType
from lowp.tflite._session import Session

__all__ = ["Interpreter", "OpResolverType", "Session"]
