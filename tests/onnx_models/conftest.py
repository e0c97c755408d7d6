import pytest

from lowp._cpu import models
from lowp._graph import reference
from lowp._graph.model import Model
from lowp.onnx import _tracing


@pytest.fixture
def graphs(monkeypatch, no_stored_plans):
    """The tensors of each graph that a session has translated so far."""
    seen = []

    def record(inputs, outputs, *others):
        if outputs:
            seen.append(reference.ordered(outputs))
        return Model(inputs, outputs, *others)

    monkeypatch.setattr(_tracing, "Model", record)
    return seen


@pytest.fixture
def packings(monkeypatch, no_stored_plans):
    """The integer weights that sessions have packed so far."""
    seen, pack = [], models.pack
    monkeypatch.setattr(models, "pack", lambda micro, matrices: seen.append(matrices.shape) or pack(micro, matrices))
    return seen
