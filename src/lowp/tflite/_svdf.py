"""SVDF: a product turns each frame into features, and a filter runs over each feature's last few values."""

from __future__ import annotations

from functools import partial

from lowp._graph import build
from lowp._graph.primitives import FLOAT32, INT8, INT16, INT32
from lowp._graph.tensor import Tensor
from lowp.tflite import _dynamic
from lowp.tflite._fixed_point import Multiplier, rescale
from lowp.tflite._floats import activate
from lowp.tflite._node import TfliteNode, Translator, Unsupported, coding_of, scale_of
from lowp.tflite._products import in_fixed_point

_FEATURE_WEIGHTS = 1
_TIME_WEIGHTS = 2
_BIAS = 3
_STATE = 4


def _features(node: TfliteNode, x: Tensor, is_asymmetric: bool) -> Tensor:
    w = build.transpose(node.input(_FEATURE_WEIGHTS), (1, 0))
    if x.dtype == FLOAT32:
        return _dynamic.product(x, w, is_asymmetric=is_asymmetric)
    state = node.input(_STATE)
    product = partial(build.product, x, w, a_zero_point=coding_of(x).zero_point)
    return in_fixed_point(product, scale_of(x) * scale_of(w) / scale_of(state), coding=coding_of(state), dtype=INT16)


def _svdf(node: TfliteNode) -> list[Tensor]:
    x = node.input(0, (INT8, FLOAT32))
    options = node.options("SVDFOptions")
    stored = node.input(_STATE)
    if x.dtype == INT8 and stored.dtype != INT16:
        raise Unsupported(f"with {stored.dtype} state")
    w = node.input(_TIME_WEIGHTS, [INT16]) if x.dtype == INT8 else _dynamic.real(node.input(_TIME_WEIGHTS))
    batch, _ = x.shape
    features, length = map(int, w.shape)
    rank = options.Rank()
    if rank < 1 or features % rank:
        raise ValueError(f"its rank, {rank}, must divide its {features} features")
    newest = build.reshape(_features(node, x, options.AsymmetricQuantizeInputs()), (batch, features, 1))
    older = build.slice_axis(build.reshape(stored, (batch, features, length)), 2, 1, length)
    memory = build.concatenate([older, newest], 2)
    # Each unit sums `rank` neighbouring features.
    wide, by_unit = INT32 if x.dtype == INT8 else FLOAT32, (features // rank, rank * length)
    terms = build.reshape(memory, (batch, *by_unit)).cast(wide) * build.reshape(w, by_unit).cast(wide)
    y = build.reshape(build.reduce("sum", terms, [2]), (batch, -1))
    if node.optional(_BIAS) is not None:
        y = y + node.input(_BIAS, [wide])
    if x.dtype == FLOAT32:
        y = activate(y, options)
    else:  # LiteRT leaves the activation to the output's range
        y = node.to_codes(rescale(y, Multiplier.of(scale_of(stored) * scale_of(w) / node.scale)))
    return [y, build.reshape(memory, stored.shape)]


TRANSLATORS: dict[str, Translator] = {"SVDF": _svdf}
STATE_INPUTS: dict[str, tuple[int, ...]] = {"SVDF": (_STATE,)}
