"""Runs a PyTorch model's linear layers and convolutions on lowp, for inference on the CPU."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "lowp.torch needs PyTorch: run `pip install torch`, or `pip install '.[torch]'` in a checkout of lowp",
        name=_error.name,
    ) from _error

from lowp.torch._convert import convert
from lowp.torch._pretrained import register_with_transformers as _register_with_transformers

__all__ = ["convert"]

_register_with_transformers()
