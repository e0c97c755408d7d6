"""The module that takes the place of an nn.Conv1d or nn.Conv2d."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from lowp._spec.window import Window
from lowp.torch._engines import Form
from lowp.torch._layer import LowpLayer
from lowp.torch._scheme import Scheme


class LowpConv(LowpLayer):
    """A sequence is an image of one line. A 1x1 convolution is a `Dense` on pixels, which needs fewer passes."""

    def __init__(self, original: Any) -> None:
        def pair(values: tuple[int, ...]) -> Any:
            return (1, *values)[-2:]

        widths = tuple(original._reversed_padding_repeated_twice)
        pads_itself = original.padding_mode == "zeros"
        left, right, top, bottom = (*widths, 0, 0)[:4] if pads_itself else (0, 0, 0, 0)
        size, stride = pair(original.kernel_size), pair(original.stride)
        window = Window(size, stride, pair(original.dilation), ((top, bottom), (left, right)))
        form = Form(tuple(original.weight.shape[:2]), Scheme(), original.bias is not None)
        is_pointwise = size == (1, 1) and original.groups == 1 and not (left or right or top or bottom)
        if not is_pointwise:
            form = form._replace(shape=(*form.shape, *size), window=window, groups=original.groups)
        super().__init__(original, form)
        self._pad_first = widths if any(widths) and not pads_itself else None
        self._skips = stride if is_pointwise and stride != (1, 1) else None
        self._description = original.extra_repr()
        self.in_channels, self.padding_mode = original.in_channels, original.padding_mode

    def forward(self, input: Tensor) -> Tensor:
        axes = len(self._weight_shape)
        if input.ndim not in (axes - 1, axes) or input.shape[1 - axes] != self.in_channels:
            sizes = "length" if axes == 3 else "height, width"
            raise ValueError(f"input must have shape ([batch,] {self.in_channels}, {sizes}), not {tuple(input.shape)}")
        if input.ndim < axes:
            return self.forward(input[None])[0]
        if self._pad_first:
            input = nn.functional.pad(input, self._pad_first, self.padding_mode)
        images = input[:, :, None] if axes == 3 else input
        if self._skips:
            images = images[:, :, :: self._skips[0], :: self._skips[1]]
        result = self._compute(images.permute(0, 2, 3, 1).contiguous()).permute(0, 3, 1, 2)
        return result[:, :, 0].contiguous() if axes == 3 else result

    def extra_repr(self) -> str:
        return self._description
