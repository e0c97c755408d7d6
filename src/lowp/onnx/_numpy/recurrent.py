"""The evaluator's LSTM, GRU and RNN, made to refuse the options that it would silently ignore."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from onnx.reference.ops import op_gru, op_lstm, op_rnn


def _strict(op_type: str, base: Any, default_activations: list[str]) -> type:
    def run(self: Any, *inputs: Any, **attributes: Any) -> Any:
        x, lengths = inputs[0], inputs[4] if len(inputs) > 4 else None
        ignored = {name: attributes[name] for name in ("clip", "input_forget") if attributes.get(name)}
        activations = attributes.get("activations") or []
        if any(name.lower() != default for name, default in zip(activations, itertools.cycle(default_activations))):
            ignored["activations"] = activations
        if lengths is not None and np.any(lengths != x.shape[1 if attributes.get("layout") else 0]):
            ignored["sequence_lens"] = lengths.tolist()
        if ignored:
            options = ", ".join(f"{name}={value!s}" for name, value in ignored.items())
            is_the_feed = list(ignored) == ["sequence_lens"]
            advice = "feed sequences of one length" if is_the_feed else "run this model with onnxruntime"
            raise NotImplementedError(f"ONNX's reference evaluator cannot run {op_type} with {options}; {advice}")
        return base._run(self, *inputs, **attributes)

    return type(op_type, (base,), {"_run": run})


RECURRENT = [
    _strict("GRU", op_gru.GRU, ["sigmoid", "tanh"]),
    _strict("LSTM", op_lstm.LSTM, ["sigmoid", "tanh", "tanh"]),
    _strict("RNN", op_rnn.RNN_14, ["tanh"]),
]
