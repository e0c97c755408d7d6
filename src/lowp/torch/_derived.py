"""What a converted layer gives to code that reads its `.weight` or `.bias`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

# These read a tensor's memory without going through an operator.
_READERS = {torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__, torch.Tensor.__repr__}
_COPIERS = {torch.Tensor.__deepcopy__, torch.Tensor.__reduce_ex__}
_READ_ONLY = "a lowp layer's weight and bias are read-only; use load_state_dict, or change the model before converting"


class DerivedTensor(torch.Tensor):
    """A read-only tensor that holds no memory: its values are computed whenever an operator needs them.

    Asking for its dtype or shape, as T5 does on every call, costs nothing. And since it has a
    `__torch_function__`, TransformerEncoderLayer calls its linear layers instead of its fused float operator.
    """

    _compute: Callable[[], torch.Tensor]

    @staticmethod
    def __new__(cls: Any, shape: tuple[int, ...], dtype: torch.dtype, compute: Callable[[], torch.Tensor]) -> Any:
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        tensor._compute = lambda: compute().to(dtype).contiguous()
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__setitem__ and isinstance(args[0], cls):
            raise RuntimeError(_READ_ONLY)
        if func in _READERS or func in _COPIERS:
            args = (args[0]._compute(), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # so that `.data` stays read-only
            return cls(args[0].shape, args[0].dtype, args[0]._compute)
        parameters = func._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | (kwargs or {})
        if any(p.alias_info and p.alias_info.is_write and isinstance(given.get(p.name), cls) for p in parameters):
            raise RuntimeError(_READ_ONLY)
        args, kwargs = tree_map_only(cls, lambda tensor: tensor._compute(), (args, kwargs or {}))
        return func(*args, **kwargs)
