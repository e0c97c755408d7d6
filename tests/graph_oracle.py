"""What a graph must return, from NumPy alone.

lowp's own definition of a graph calls `lowp.matmul` and `lowp.conv2d`, so a fault in those would be on both sides of a
comparison. Here their results come from `oracle`.
"""

import copy
from functools import partial

import oracle

from lowp._graph import ops, reference
from lowp._graph.sizes import value_of


def _stage(op, factor):
    """A factor is a row scale that may be any float, so it is set without the stage's checks."""
    stage = copy.copy(op.output)
    if factor is not None:
        object.__setattr__(stage, "row_scale", factor)
    return stage


def _product(op, a, b, zero_point, factor=None):
    zero_points = {"a_zero_point": zero_point, "b_zero_point": op.b_zero_point}
    return oracle.matmul(a, b, **zero_points, bias=op.bias, output=_stage(op, factor))


def _convolution(op, x, w, zero_point, factor=None):
    window = {"stride": op.window.stride, "padding": op.window.padding, "dilation": op.window.dilation}
    zero_points = {"x_zero_point": zero_point, "w_zero_point": op.w_zero_point}
    return oracle.conv2d(x, w, **window, **zero_points, groups=op.groups, bias=op.bias, output=_stage(op, factor))


_LAYERS = {ops.Product: _product, ops.Convolution: _convolution}


def run(outputs, feeds, bindings):
    """The values of `outputs`, given the arrays of the inputs and the values of the symbols."""
    values = dict(feeds)
    for tensor in reference.ordered(outputs):
        if tensor in values:
            continue
        inputs = [values[source] for source in tensor.inputs]
        if layer := _LAYERS.get(type(tensor.op)):
            values[tensor] = layer(tensor.op.with_sizes(partial(value_of, bindings=bindings)), *inputs)
        else:
            values[tensor] = reference.evaluate(tensor, inputs, bindings)
    return [values[tensor] for tensor in outputs]
