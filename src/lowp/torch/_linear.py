"""The module that takes a linear layer's place."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd.forward_ad import unpack_dual

from lowp._dense import Dense
from lowp.torch._derived import READ_ONLY, DerivedTensor
from lowp.torch._team import team_of

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NO_DERIVATIVES = (
    "a model from lowp.torch.convert is for inference only, and has no backward pass or forward-mode derivative; "
    "train or differentiate the original model, then convert it again"
)


def _check_on_cpu(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        fix = "load real values on the CPU first" if tensor.is_meta else "move it there with .cpu()"
        raise ValueError(f"{name} is on the {tensor.device} device, but lowp.torch runs on the CPU; {fix}")


def _as_floats(name: str, tensor: torch.Tensor) -> np.ndarray:
    """`tensor`'s own memory, unless it is bfloat16, which NumPy lacks."""
    _check_on_cpu(name, tensor)
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {tensor.dtype}; use .float()")
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


class _NoBackward(torch.autograd.Function):
    """Stays in the autograd graph, so that a backward pass fails instead of silently stopping here."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, layer: LowpLinear) -> torch.Tensor:
        return layer.forward(x.detach())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise RuntimeError(_NO_DERIVATIVES)


class LowpLinear(nn.Module):
    """A `lowp.Dense` as a module. `columns_first` says that `weight` is (out, in), as in nn.Linear."""

    _dtype_witness: torch.Tensor

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, *, columns_first: bool) -> None:
        super().__init__()
        self._columns_first, self._has_bias = columns_first, bias is not None
        self._weight_shape = tuple(weight.shape)
        self._dense = self._quantize(weight, bias)
        self.in_features, self.out_features = self._flip(weight).shape
        # Empty, but model.half() and model.to() convert it, and `weight` reports its dtype.
        self.register_buffer("_dtype_witness", weight.detach().new_empty(0), persistent=False)

    def _flip(self, weight: Any) -> Any:
        """From the original module's layout to Dense's (in, out), or back."""
        return weight.T if self._columns_first else weight

    def _quantize(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Dense:
        return Dense(self._flip(_as_floats("weight", weight)), None if bias is None else _as_floats("bias", bias))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():  # it would trace lowp's own NumPy code, and rewrite it in torch
            return torch.compiler.disable(self.forward)(input)  # type: ignore[no-untyped-call]
        if torch._C._is_tracing():
            raise RuntimeError("a trace would record a lowp layer's result as a constant; trace the original model")
        if unpack_dual(input).tangent is not None:  # type: ignore[no-untyped-call]
            raise RuntimeError(_NO_DERIVATIVES)
        if input.requires_grad and torch.is_grad_enabled():
            return _NoBackward.apply(input, self)  # type: ignore[no-untyped-call]
        if input.is_nested:  # TransformerEncoder makes these from padded batches
            return torch.nested.as_nested_tensor([self.forward(part) for part in input.unbind()], layout=input.layout)
        usual = input.dtype is torch.float32 and input.is_cpu
        rows = input.numpy() if usual else _as_floats("input", input)
        result = torch.from_numpy(self._dense._run(rows, team_of(torch.get_num_threads())))
        return result if usual else result.to(input.dtype)

    @property
    def weight(self) -> torch.Tensor:
        """The float weights that the 8-bit ones stand for."""

        def dequantize() -> torch.Tensor:
            arguments = self._dense._arguments()
            return torch.from_numpy(self._flip(arguments["values"] * arguments["scale"]))

        return DerivedTensor(self._weight_shape, self._dtype_witness.dtype, dequantize)

    @property
    def bias(self) -> torch.Tensor | None:
        def read() -> torch.Tensor:
            return torch.from_numpy(self._dense._arguments()["bias"])

        return DerivedTensor((self.out_features,), self._dtype_witness.dtype, read) if self._has_bias else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            raise RuntimeError(READ_ONLY)
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self._has_bias}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # Not named "weight", which a float model would load as if the codes were its values.
        arguments = self._dense._arguments()
        destination[f"{prefix}weight_int8"] = torch.from_numpy(self._flip(arguments["values"])).contiguous()
        destination[f"{prefix}weight_scale"] = torch.from_numpy(arguments["scale"])
        if self._has_bias:
            destination[f"{prefix}bias"] = torch.from_numpy(arguments["bias"])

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
        vector = (self.out_features,)
        shapes = {"weight_int8": self._weight_shape, "weight_scale": vector}
        if "weight" in given:
            shapes = {"weight": self._weight_shape}
        if self._has_bias:
            shapes["bias"] = vector
        missing_keys += [prefix + name for name in shapes if name not in given]
        unexpected_keys += [prefix + name for name in given if name not in shapes]
        found = {name: given[name] for name in shapes if name in given}
        try:
            for name, value in found.items():
                if (shape := tuple(value.shape)) != shapes[name]:
                    raise ValueError(f"{name} must have shape {shapes[name]}, not {shape}")
            if found:
                self._dense = self._rebuild(found if len(found) == len(shapes) else self.state_dict() | found)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"in layer {prefix.removesuffix('.')!r}, {error}")

    def _rebuild(self, state: dict[str, torch.Tensor]) -> Dense:
        if "weight" in state:
            return self._quantize(state["weight"], state.get("bias"))
        _check_on_cpu("weight_int8", state["weight_int8"])
        return Dense._from_quantized(
            self._flip(state["weight_int8"].numpy()),
            _as_floats("weight_scale", state["weight_scale"]),
            _as_floats("bias", state["bias"]) if self._has_bias else None,
        )
