"""Tensors as NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch._C import _to_dlpack

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Lent:
    """For `np.from_dlpack`. `Tensor.numpy` would forbid resizing for ever, and `Tensor.__dlpack__` is slow."""

    __slots__ = ("tensor",)
    tensor: torch.Tensor

    def __dlpack__(self, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None) -> Any:
        return _to_dlpack(self.tensor)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A CPU tensor's own memory, unless it is bfloat16, which NumPy lacks."""
    lent = Lent()
    lent.tensor = tensor.float() if tensor.dtype is torch.bfloat16 else tensor.resolve_neg()
    return np.from_dlpack(lent)


def check_on_cpu(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cpu:
        fix = "load real values on the CPU first" if tensor.is_meta else "move it there with .cpu()"
        raise ValueError(f"{name} is on the {tensor.device} device, but lowp.torch runs on the CPU; {fix}")
    return tensor


def check_floats(name: str, tensor: torch.Tensor) -> torch.Tensor:
    check_on_cpu(name, tensor)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {tensor.dtype}; use .float()")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be dense, not {tensor.layout}; use .to_dense()")
    return tensor
