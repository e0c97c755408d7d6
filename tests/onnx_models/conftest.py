import pytest

import lowp


@pytest.fixture
def packings(monkeypatch):
    """The weights given to lowp.prepare and lowp.prepare_conv2d so far."""
    seen = []

    def recorded(prepare):
        def record(weights, **options):
            seen.append(weights)
            return prepare(weights, **options)

        return record

    for name in ("prepare", "prepare_conv2d"):
        monkeypatch.setattr(lowp, name, recorded(getattr(lowp, name)))
    return seen
