"""The module that takes a linear layer's place."""

from __future__ import annotations

from typing import Any

import torch
from numpy import from_dlpack
from torch import Tensor, float32, from_numpy, get_num_threads, is_grad_enabled, nn
from torch._C import _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from lowp.torch._arrays import Lent
from lowp.torch._engines import Form
from lowp.torch._layer import LowpLayer
from lowp.torch._scheme import Codes, Scheme
from lowp.torch._team import team_of


class LowpLinear(LowpLayer):
    """A `lowp.Dense` as a module, for an nn.Linear or for the Conv1D of transformers."""

    def __init__(self, original: Any, scheme: Scheme) -> None:
        columns_first = isinstance(original, nn.Linear)
        n, k = original.weight.shape[:: 1 if columns_first else -1]
        super().__init__(original, Form((n, k), scheme, original.bias is not None), columns_first=columns_first)
        self.in_features, self.out_features = k, n

    def _adopt(self, values: Codes) -> None:
        super()._adopt(values)
        assert self._engine.dense
        self._calls_by_team = self._engine.dense._product.calls_by_team

    def forward(self, input: Any = None, *, x: Any = None) -> Tensor:
        """`x` is Conv1D's name for the input."""
        # Decoding is bound by this path's overhead, so it makes as few calls as it can.
        if (
            not is_dynamo_compiling()
            and type(input) is Tensor
            and input.dtype is float32
            and input.is_cpu
            and not (input.requires_grad and is_grad_enabled())
            and not (input.is_nested or input.is_neg())
            and not (_is_any_autocast_enabled() or _is_tracing() or _len_torch_dispatch_stack())
            and forward_ad._current_level < 0
            and self._has_own_buffers()
        ):
            lent = Lent()
            lent.tensor = input
            try:
                rows = from_dlpack(lent)
            except (RuntimeError, BufferError):  # it has no memory of its own, as when sparse or under vmap
                return self._compute(input)
            team = team_of(get_num_threads())
            result = self._calls_by_team[team].latest(None, rows)
            return from_numpy(self._engine.run(rows, team) if result is None else result)
        return self._forward_any(x if input is None else input)

    def _forward_any(self, input: Any) -> Tensor:
        if not isinstance(input, Tensor):
            raise TypeError(f"input must be a tensor, not a {type(input).__name__}; for a graph, use torch.export")
        return self._forward_nested(input) if input.is_nested else self._compute(input)

    def _forward_nested(self, batch: Any) -> Tensor:
        if batch.layout is not torch.jagged:  # TransformerEncoder makes these from padded batches
            return torch.nested.as_nested_tensor([self.forward(part) for part in batch.unbind()])
        # The same offsets give the same ragged size, without which the result could not be added to the input.
        return torch.nested.nested_tensor_from_jagged(
            self.forward(batch.values()),
            batch.offsets(),
            batch.lengths(),
            jagged_dim=batch._ragged_idx,
            min_seqlen=batch._maybe_min_seqlen,
            max_seqlen=batch._maybe_max_seqlen,
        )

    def extra_repr(self) -> str:
        bits, block_size = self._form.scheme
        blocks = f", bits={bits}, block_size={block_size}" if block_size else ""
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self._form.has_bias}{blocks}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_calls_by_team"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_dense" not in state:
            super().__setstate__(state)
            return
        # Earlier releases pickled a `Dense`, and the witness as a buffer.
        values, scale, bias = state.pop("_dense")._arguments().values()
        dtype, form = (
            state["_buffers"].pop("_dtype_witness").dtype,
            Form(values.T.shape, Scheme(), state.pop("_has_bias")),
        )
        state["_non_persistent_buffers_set"].discard("_dtype_witness")
        super().__setstate__(state | {"_form": form, "_engine": Codes(values.T, scale, bias)})
        self._witness(dtype)
