"""The geometry of sliding windows, which convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from lowp._spec.checks import check_choice
from lowp._spec.symbols import larger, smaller, where
from lowp.onnx._node import Node


class WindowAxis(NamedTuple):
    """How a window slides along one spatial axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


def window_axes(node: Node, sizes: Sequence[int], kernel: Sequence[int]) -> list[WindowAxis]:
    """How the window slides along each axis, from a node's strides, dilations and padding."""
    rank, auto_pad = len(kernel), node.attribute("auto_pad") or "NOTSET"
    check_choice("auto_pad", auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    strides, dilations = (node.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (node.attribute("pads") if auto_pad == "NOTSET" else None) or [0] * 2 * rank
    if (len(sizes), len(strides), len(dilations), len(pads)) != (rank, rank, rank, 2 * rank):
        raise ValueError(
            f"a kernel of shape {tuple(kernel)} needs {rank} spatial sizes, strides and dilations, and "
            f"{2 * rank} pads, not {tuple(sizes)}, {strides}, {dilations} and {pads}"
        )
    axes = list(map(WindowAxis, kernel, strides, dilations, pads[:rank], pads[rank:]))
    if not auto_pad.startswith("SAME"):
        return axes
    return [_padded_to_same(axis, size, auto_pad) for axis, size in zip(axes, sizes, strict=True)]


def _padded_to_same(axis: WindowAxis, size: int, auto_pad: str) -> WindowAxis:
    total = larger(axis.span - 1 - (size - 1) % axis.stride, 0)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return axis._replace(before=before, after=total - before)


def with_ceil_mode(node: Node, axis: WindowAxis, size: int) -> WindowAxis:
    """A pool's axis, padded further if its last window reaches past the node's own padding."""
    if not node.attribute("ceil_mode"):
        return axis
    slack = axis.before + size + axis.after - axis.span
    last_start = -(-slack // axis.stride) * axis.stride
    last_start = where(last_start >= axis.before + size, last_start - axis.stride, last_start)
    return axis._replace(after=larger(last_start + axis.span - axis.before - size, 0))


def kept_parts(node: Node, axes: Sequence[WindowAxis], sizes: Sequence[int]) -> list[slice]:
    """Along each axis, the part of a transposed convolution's full result that its padding leaves."""
    return [_kept_part(node, index, axes[index], sizes[index]) for index in range(-len(axes), 0)]


def _kept_part(node: Node, index: int, axis: WindowAxis, size: int) -> slice:
    """`index` counts from the end, as `output_shape` may begin with the batch and the channels."""
    extra, auto_pad = node.attribute("output_padding"), node.attribute("auto_pad", "")
    full = (size - 1) * axis.stride + axis.span + (extra[index] if extra else 0)
    if shape := node.attribute("output_shape"):
        length = shape[index]
    elif auto_pad.startswith("SAME"):
        length = smaller(size * axis.stride, full)
    else:
        return slice(axis.before, full - axis.after)
    total = larger(full - length, 0)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return slice(before, before + length)


def plane(axes: Sequence[WindowAxis]) -> dict[str, Any]:
    """The keywords of `lowp.conv2d` for one axis or two. One is taken as an image a pixel high."""
    down, across = (WindowAxis(taps=1, stride=1, dilation=1, before=0, after=0), *axes)[-2:]
    return {
        "stride": (down.stride, across.stride),
        "dilation": (down.dilation, across.dilation),
        "padding": ((down.before, down.after), (across.before, across.after)),
    }


def kept_plane(node: Node, axes: Sequence[WindowAxis], sizes: Sequence[int]) -> dict[str, Any]:
    """As `plane`, the keywords of a transposed convolution."""
    window, kept = plane(axes), [slice(0, 1), *kept_parts(node, axes, sizes)][-2:]
    return {
        "size": [part.stop - part.start for part in kept],
        "before": [part.start for part in kept],
        "stride": window["stride"],
        "dilation": window["dilation"],
    }
