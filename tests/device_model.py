"""An accelerator as its designer might model it, a multiply at a time in Python integers. It uses nothing of lowp."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Device:
    """One convolution, with its registers. A product is a 1x1 convolution of an image one pixel wide."""

    w: np.ndarray  # (out_channels, height, width, channels)
    bias: np.ndarray
    multiplier: np.ndarray
    right_shift: np.ndarray
    x_zero_point: int = 0
    y_zero_point: int = 0
    clamp: tuple = (-128, 127)
    stride: int = 1
    padding: tuple = ((0, 0), (0, 0))
    groups: int = 1
    sum_bits: int = 64
    overflow: str = "wraps"  # or "saturates", at the end; or "sticks", saturating at each step
    cut_bits: int = 0
    rounding: str = "double"

    def but(self, **changes):
        return replace(self, **changes)

    def _held(self, total):
        half = 1 << self.sum_bits - 1
        return (total + half) % (2 * half) - half if self.overflow == "wraps" else max(-half, min(total, half - 1))

    def _sum(self, window, channel):
        total = int(self.bias[channel])
        for code, weight in zip(window, self.w[channel].ravel().tolist(), strict=True):
            total += (code - self.x_zero_point) * weight
            total = self._held(total) if self.overflow == "sticks" else total
        return self._held(total)

    def _code(self, total, channel):
        product = total * (int(self.multiplier[channel]) >> self.cut_bits << self.cut_bits)
        shift = int(self.right_shift[channel])
        if self.rounding == "double":
            high = (product + 2**30) // 2**31
            scaled = (2 * abs(high) + 2**shift) // 2 ** (shift + 1) * (1 if high > 0 else -1)
        else:
            scaled = (product + (2 ** (30 + shift) if self.rounding == "single" else 0)) // 2 ** (31 + shift)
        return max(self.clamp[0], min(scaled + self.y_zero_point, self.clamp[1]))

    def __call__(self, x):
        channels, height, width, depth = self.w.shape
        padded = np.pad(x.astype(int), [(0, 0), *self.padding, (0, 0)], constant_values=self.x_zero_point)
        tops, lefts = (range(0, padded.shape[1 + i] - taps + 1, self.stride) for i, taps in enumerate((height, width)))
        y = np.empty((len(x), len(tops), len(lefts), channels), int)
        for image, row, column, channel in np.ndindex(y.shape):
            first = channel // (channels // self.groups) * depth
            window = padded[image, tops[row] :, lefts[column] :, first:][:height, :width, :depth]
            y[image, row, column, channel] = self._code(self._sum(window.ravel().tolist(), channel), channel)
        return y
