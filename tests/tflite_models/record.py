"""Digests of what LiteRT gives for each case, so that the tests need no LiteRT.

After a change to a case, run `python -m tflite_models.record` in `tests`.
"""

import hashlib
import json
from pathlib import Path

from tflite_models import cases, float_cases, stateful_cases  # noqa: F401  (they add their cases)
from tflite_models.building import on_litert

PATH = Path(__file__).with_name("recorded.json")
SEEDS = (0, 1)


def digest(arrays):
    described = b"".join(f"{array.dtype}{array.shape}".encode() + array.tobytes() for array in arrays)
    return hashlib.sha256(described).hexdigest()[:16]


def expected(name, seed):
    model = cases.build(name, seed)
    return on_litert(bytes(model), model.feeds_in_turn(), [y.name for y in model.results])


if __name__ == "__main__":
    digests = {name: " ".join(digest(expected(name, seed)) for seed in SEEDS) for name in sorted(cases.EXACT)}
    PATH.write_text(json.dumps(digests, indent=1) + "\n")
