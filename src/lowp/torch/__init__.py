"""Runs a PyTorch model's linear layers on lowp, for inference on the CPU."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "lowp.torch needs PyTorch: run `pip install torch`, or `pip install '.[torch]'` in a checkout of lowp",
        name=_error.name,
    ) from _error

from lowp.torch._convert import convert

__all__ = ["convert"]
