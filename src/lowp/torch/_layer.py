"""What all converted layers share: their tensors, state dicts and pickles."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from lowp.torch._arrays import as_array, check_floats, check_on_cpu
from lowp.torch._derived import READ_ONLY, DerivedTensor
from lowp.torch._engines import Engine, Form, dequantize
from lowp.torch._operators import NO_DERIVATIVES, tensors_of, values_of
from lowp.torch._scheme import Codes
from lowp.torch._team import team_of

_NO_TORCHSCRIPT = (
    "TorchScript cannot hold a lowp layer; use torch.export or torch.compile, or script or trace the original model"
)
_PACKED = ("_data", "_terms")


class LowpLayer(nn.Module):
    """It is made from a float module's geometry alone, and has no values until `load`."""

    _data: Tensor
    _terms: Tensor
    _engine: Engine
    # transformers gives a missing weight random values, but refuses one of the wrong shape.
    saves_placeholder = False

    def __init__(self, original: Any, form: Form, *, columns_first: bool = True) -> None:
        """`columns_first` says that the original's weight has the output features first."""
        super().__init__()
        self._form, self._columns_first, self._weight_shape = form, columns_first, tuple(original.weight.shape)
        self._witness(original.weight.dtype)

    def _witness(self, dtype: torch.dtype) -> None:
        # Empty, but `next(parameters())` finds it, model.half() converts it, and `weight` reports its dtype.
        self._dtype_witness = nn.Parameter(torch.empty(0, dtype=dtype, device="cpu"), requires_grad=False)

    def _adopt(self, values: Codes) -> None:
        self._engine = Engine(self._form, values)
        self._form_text = json.dumps(self._engine.form)
        self._adopted = tensors_of(self._engine, self._form_text)
        for name, tensor in zip(_PACKED, self._adopted, strict=True):
            self.register_buffer(name, tensor, persistent=False)

    def _has_own_buffers(self) -> bool:
        """Once they are written to or replaced, the engine is stale, and only the operator follows them."""
        data, terms = self._adopted
        buffers = self._buffers
        return buffers["_data"] is data and buffers["_terms"] is terms and not (data._version or terms._version)

    def _values(self) -> Codes:
        return values_of(self._data, self._terms, self._engine.form)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.type()` and `.to_empty()` would ruin the buffers, which hold bits and not numbers."""

        def sparing(tensor: Tensor) -> Tensor:
            return tensor if any(tensor is self._buffers.get(name) for name in _PACKED) else fn(tensor)

        return super()._apply(sparing, recurse)  # type: ignore[no-untyped-call]

    def _flip(self, weight: Any) -> Any:
        """From the original module's layout to that with the output features first, or back."""
        return weight if self._columns_first else weight.T

    def _as_original(self, weight: Any) -> Any:
        return self._flip(weight).reshape(self._weight_shape)

    def entries(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each value in the state dict. The scales of blocks may also be float16."""
        (n, k, *_), scheme = self._form.shape, self._form.scheme
        codes, scale = scheme.block_shapes(k, n) if scheme.block_size else (self._weight_shape, (n,))
        entries = {
            scheme.key: (codes, torch.uint8 if scheme.block_size else torch.int8),
            "weight_scale": (scale, torch.float32),
        }
        return entries | ({"bias": ((n,), torch.float32)} if self._form.has_bias else {})

    def load(self, state: dict[str, Any]) -> None:
        """Loads the layer from all of `entries`, or from a float "weight" and "bias"."""
        shape, scheme = self._form.shape, self._form.scheme
        bias = as_array(check_floats("bias", state["bias"]).detach()) if self._form.has_bias else None
        if "weight" in state:
            weight = self._flip(check_floats("weight", state["weight"]).detach())
            codes, scale = scheme.quantize(weight.reshape(shape[0], math.prod(shape[1:])))
        else:
            given, (_, dtype) = check_on_cpu(scheme.key, state[scheme.key]), self.entries()[scheme.key]
            if given.dtype != dtype:
                raise TypeError(f"{scheme.key} must be {dtype}, not {given.dtype}; do not cast a state dict")
            codes = as_array(given if scheme.block_size else self._flip(given))
            scale = as_array(check_floats("weight_scale", state["weight_scale"]))
            if scheme.block_size:
                scale = _narrowed(scale)
        self._adopt(Codes(codes if scheme.block_size else codes.reshape(shape), scale, bias))

    def _compute(self, x: Tensor) -> Tensor:
        """Runs the layer on any dense tensor with the features last, in any of torch's modes."""
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise RuntimeError(_NO_TORCHSCRIPT)
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:  # type: ignore[no-untyped-call]
            raise RuntimeError(NO_DERIVATIVES)
        dtype = check_floats("input", x).dtype
        if dtype is not torch.float64 and torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
        if x.requires_grad and torch.is_grad_enabled():
            result = torch.ops.lowp.layer.tracked(x, self._data, self._terms, self._form_text)
        elif torch.compiler.is_compiling() or type(x) is not Tensor or _is_intercepted() or not self._has_own_buffers():
            result = torch.ops.lowp.layer.default(x, self._data, self._terms, self._form_text)
        else:
            result = torch.from_numpy(self._engine.run(as_array(x), team_of(torch.get_num_threads())))
        return result if dtype is torch.float32 else result.to(dtype)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(_NO_TORCHSCRIPT)

    @property
    def weight(self) -> Tensor:
        """The float weights that the codes stand for."""
        dtype = self._dtype_witness.dtype
        if torch.compiler.is_compiling():  # which drops this, if only the dtype or shape is used
            return self._as_original(torch.ops.lowp.weight(self._data, self._terms, self._form_text)).to(dtype)
        return DerivedTensor(
            self._weight_shape,
            dtype,
            lambda: torch.from_numpy(self._as_original(dequantize(self._form, self._values()))),
        )

    @property
    def bias(self) -> Tensor | None:
        if not self._form.has_bias:
            return None
        n, dtype = self._form.shape[0], self._dtype_witness.dtype

        def read() -> Tensor:
            return self._terms[len(self._terms) - n :].view(torch.float32).clone()

        return read().to(dtype) if torch.compiler.is_compiling() else DerivedTensor((n,), dtype, read)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            raise RuntimeError(READ_ONLY)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the packed weights, which suit only this CPU."""
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        buffers = {name: tensor for name, tensor in self._buffers.items() if name not in _PACKED}
        del state["_adopted"]
        return state | {"_engine": self._values(), "_buffers": buffers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._adopt(state["_engine"])

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        codes, scale, bias = self._values()
        values = codes if self._form.scheme.block_size else self._as_original(codes), scale, bias
        for name, value in zip(self.entries(), values, strict=False):
            destination[prefix + name] = torch.from_numpy(np.ascontiguousarray(value))
        if self.saves_placeholder:
            destination[prefix + "weight"] = torch.zeros(1, dtype=torch.uint8)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Takes the entries of a converted model, or those of the float model, which it quantizes."""
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        if _is_placeholder(given.get("weight")):
            del given["weight"]
        shapes = {name: shape for name, (shape, _) in self.entries().items()}
        if "weight" in given:
            shapes = {"weight": self._weight_shape} | {name: shapes[name] for name in shapes if name == "bias"}
        missing_keys += [prefix + name for name in shapes if name not in given]
        unexpected_keys += [prefix + name for name in given if name not in shapes]
        found = {name: given[name] for name in shapes if name in given}
        try:
            if other := next((name for name in given if name.startswith("weight_int") and name not in shapes), None):
                raise ValueError(f"{other} is not {self._form.scheme.key}; convert with the same bits and block_size")
            for name, value in found.items():
                if (shape := tuple(value.shape)) != shapes[name]:
                    raise ValueError(f"{name} must have shape {shapes[name]}, not {shape}")
            if found:
                kept = {} if len(found) == len(shapes) else self.state_dict()
                kept.pop("weight", None)  # the placeholder
                self.load(kept | found)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"in layer {prefix.removesuffix('.')!r}, {error}")


def _is_placeholder(weight: Any) -> bool:
    return isinstance(weight, Tensor) and weight.shape == (1,)


def _is_intercepted() -> bool:
    """Whether a dispatch mode or a transform such as vmap needs to see an operator."""
    return bool(torch._C._len_torch_dispatch_stack()) or torch._C._are_functorch_transforms_active()


def _narrowed(scale: np.ndarray) -> np.ndarray:
    """float16 if that loses nothing, since transformers widens the scales that it loads."""
    with np.errstate(over="ignore", under="ignore"):
        narrow = scale.astype(np.float16)
    return narrow if np.array_equal(narrow, scale) else scale.astype(np.float32)
