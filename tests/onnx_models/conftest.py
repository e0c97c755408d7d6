import pytest

from lowp._graph import ops, reference
from lowp._graph.model import Model
from lowp.onnx import _tracing


@pytest.fixture
def graphs(monkeypatch):
    """The tensors of each graph that a session has translated so far."""
    seen = []

    def record(inputs, outputs, trace):
        if outputs:
            seen.append(reference.ordered(outputs))
        return Model(inputs, outputs, trace)

    monkeypatch.setattr(_tracing, "Model", record)
    return seen


class Packings:
    def __init__(self, graphs):
        self._graphs = graphs

    def __len__(self):
        layers = [x for graph in self._graphs for x in graph if isinstance(x.op, ops.Product | ops.Convolution)]
        return sum(layer.inputs[1].value is not None for layer in layers)


@pytest.fixture
def packings(graphs):
    """Its length is how many layers with constant weights have been translated so far. Each is packed once."""
    return Packings(graphs)
