"""What a converted layer gives to code that reads its `.weight` or `.bias`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# These read a tensor's memory without going through an operator.
_READERS = ("numpy", "tolist", "__array__", "__deepcopy__", "__dlpack__", "__format__", "__reduce_ex__", "__repr__")
# And these write to it.
_WRITERS = (torch.Tensor.__setitem__, torch.Tensor.data.__set__)  # type: ignore[attr-defined]
READ_ONLY = "a lowp layer's weight and bias are read-only; use load_state_dict, or change the model before converting"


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
        if func in _WRITERS and isinstance(args[0], cls):
            raise RuntimeError(READ_ONLY)
        if getattr(func, "__name__", None) in _READERS:
            args = (args[0]._compute(), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:  # so that `.data` stays read-only
            return cls(args[0].shape, args[0].dtype, args[0]._compute)
        parameters = func._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | (kwargs or {})
        written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        if any(isinstance(tensor, cls) for tensor in tree_leaves(written)):
            raise RuntimeError(READ_ONLY)
        args, kwargs = tree_map_only(cls, lambda tensor: tensor._compute(), (args, kwargs or {}))
        return func(*args, **kwargs)
