"""Seeded random arguments: sizes, operands in any layout, zero points and output stages."""

import math
import random

import numpy as np

import lowp

EIGHT_BIT = (np.int8, np.uint8)
CODES = (*EIGHT_BIT, np.int16)
JUNK = 0x5A  # fills the gaps of a strided array

# Every stage with each of its roundings and dtypes.
STAGE_FORMS = [
    *((lowp.Accumulator, None, dtype) for dtype in (np.int32, np.uint32, np.int64)),
    *(
        (lowp.FixedPoint, way, dtype)
        for way in ("double", "double_up", "single", "q15")
        for dtype in (*CODES, np.int32)
    ),
    *((lowp.IntegerScale, way, dtype) for way in ("floor", "nearest") for dtype in CODES),
    *((lowp.FloatScale, way, dtype) for way in ("even", "away") for dtype in CODES),
    (lowp.Dequantize, None, np.float32),
]
# One for each width of result, for tests of layouts rather than of arithmetic: each form costs a compile.
COMMON_FORMS = [
    (lowp.FloatScale, "even", np.int8),
    (lowp.FloatScale, "even", np.uint8),
    (lowp.FixedPoint, "double", np.int16),
    (lowp.Accumulator, None, np.int32),
    (lowp.Accumulator, None, np.int64),
    (lowp.Dequantize, None, np.float32),
]


def form_name(form):
    stage, rounding, dtype = form
    return "-".join(filter(None, (stage.__name__, rounding, dtype.__name__)))


def plain_memory(size):
    return np.empty(size, np.uint8)


def with_strides(values, strides, allocate=plain_memory):
    """A copy of `values` with these strides, and its memory, which has not a byte to spare at either end."""
    reaches = [(length - 1) * stride for length, stride in zip(values.shape, strides, strict=True)]
    if not values.size:
        return values.copy(), allocate(0)
    memory = allocate(sum(map(abs, reaches)) + values.itemsize)
    memory[:] = JUNK
    array = np.ndarray(values.shape, values.dtype, memory, -sum(min(reach, 0) for reach in reaches), strides)
    array[...] = values
    return array, memory


class Draw(random.Random):
    """`allocate` supplies the memory of each array, and `forms` are the stages to choose from."""

    def __init__(self, seed, forms=COMMON_FORMS, allocate=plain_memory):
        super().__init__(seed)
        self.forms, self.allocate = forms, allocate

    def chance(self, probability):
        return self.random() < probability

    def size(self, most):
        """From 0 to `most`: often small, and often beside a multiple of a tile or a vector."""
        kind = self.random()
        if kind < 0.03:
            return 0
        if kind < 0.3:
            return min(self.randint(1, 4), most)
        if kind < 0.6:
            return min(self.choice((4, 6, 8, 16, 32, 64)) * self.randint(1, 4) + self.randint(-1, 1), most)
        return self.randint(1, most)

    def integers(self, low, high, shape):
        bits = np.frombuffer(self.randbytes(8 * math.prod(shape)), np.int64)
        return (bits % (high - low + 1) + low).reshape(shape)

    def fractions(self, shape):
        return self.integers(0, 2**53 - 1, shape) / 2**53

    def eight_bit(self, shape, dtype=None):
        return np.frombuffer(self.randbytes(math.prod(shape)), dtype or self.choice(EIGHT_BIT)).reshape(shape).copy()

    def activations(self, shape):
        return self.operand(shape, np.int16 if self.chance(0.2) else None)

    def operand(self, shape, dtype=None):
        """In any layout, and sometimes of its dtype's extremes alone, where 16-bit shortcuts saturate."""
        dtype = np.dtype(dtype or self.choice(EIGHT_BIT))
        values = np.frombuffer(self.randbytes(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
        if self.chance(0.15):
            extremes = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
            values = extremes[values & self.choice((0, 1)) ^ self.choice((0, 1))]
        return self.laid_out(values)

    def strides(self, values, may_repeat):
        if self.chance(0.45):
            return values.strides
        order, style = list(range(values.ndim)), self.random()
        if style < 0.35:
            order[-2:] = order[:-3:-1]
        elif style < 0.55:
            self.shuffle(order)
        strides, stride, plain = [0] * values.ndim, values.itemsize, self.chance(0.4)
        for axis in reversed(order):
            if not plain and self.chance(0.4):
                stride = self.choice((2 * stride, stride + 1, stride + 3 * values.itemsize))
            direction = 1 if plain else self.choice((1, 1, 1, -1, -1, 0 if may_repeat else 1))
            strides[axis] = stride * direction
            stride *= values.shape[axis]
        return tuple(strides)

    def laid_out(self, values):
        """An input in any layout. A stride of 0 repeats values, so take the expected result from what is returned."""
        if values.itemsize > 1 and self.chance(0.05):
            values = values.astype(values.dtype.newbyteorder())
        array, _ = with_strides(values, self.strides(values, may_repeat=True), self.allocate)
        array.flags.writeable = False
        return array

    def zero_point(self, dtype, shapes=()):
        """An integer or an array of one of `shapes`; usually within `dtype`, but sometimes anywhere in int16."""
        low = -128 if dtype == np.int8 else 0
        low, high = (-(2**15), 2**15 - 1) if dtype.itemsize > 1 or self.chance(0.08) else (low, low + 255)
        if shapes and self.chance(0.35):
            return self.laid_out(self.integers(low, high, self.choice(shapes)).astype(np.int16))
        return self.choice((0, 0, 128, -128, low, high, self.randint(low, high), self.randint(low, high)))

    def bias(self, n, input_dtype):
        if self.chance(0.5):
            return None
        bound = 2**15 if self.chance(0.85) else 2**47 if input_dtype.itemsize > 1 else 2**31
        return self.laid_out(self.integers(-bound, bound - 1, (n,)).astype(np.int64 if bound > 2**31 else np.int32))

    def stage(self, acc, row_shapes=()):
        """A stage whose scale mostly spreads the sums `acc` over its codes, since saturated results hide errors."""
        stage, rounding, dtype = self.choice(self.forms)
        if stage is lowp.Accumulator:
            return stage(dtype)
        n, largest = acc.shape[-1], int(abs(acc).max(initial=1))
        shift = largest.bit_length() - min(8 * np.dtype(dtype).itemsize, 30) + self.randint(-1, 3)

        def per_column(low, high):
            return self.laid_out(self.integers(low, high, (n,))) if self.chance(0.5) else self.randint(low, high)

        def shifts(centre, low, high):
            centre = self.randint(low, high) if self.chance(0.1) else min(max(centre, low), high)
            return per_column(max(centre - 1, low), min(centre + 1, high))

        bits = self.choice((1, 2, 31))  # a multiplier with few bits makes ties common
        mantissa = per_column(2 ** (bits - 1), 2**bits - 1)
        if stage is lowp.Dequantize:
            row_scale = self.fractions(self.choice([(), *row_shapes])) if self.chance(0.5) else None
            float_bias = per_column(-9999, 9999) / 7 if self.chance(0.5) else None
            clamp = self._clamp(-largest // 2, largest // 2)
            return stage(mantissa / 2.0**bits, row_scale=row_scale, float_bias=float_bias, clamp=clamp)
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        common = {"dtype": dtype, "rounding": rounding, "clamp": self._clamp(low - 9, high + 9)}
        if stage is lowp.IntegerScale:
            offset = per_column(-min(largest, 2**31), min(largest, 2**31 - 1))
            return stage(mantissa, shifts(shift + bits, 0, 31), offset=offset, **common)
        common["zero_point"] = self.choice((0, low, high, self.randint(low, high), (low + high) // 2))
        if self.chance(0.05):  # outside the dtype
            common["zero_point"] = self.choice((min(high + 1, 2**15 - 1), -(2**15), 2**15 - 1, self.randint(-999, 999)))
        if stage is lowp.FixedPoint:
            return stage(mantissa * 2 ** (31 - bits), shifts(shift, -14 if rounding == "q15" else -30, 31), **common)
        return stage(mantissa * 0.5 ** (bits + shifts(shift, -60, 60)), **common)

    def _clamp(self, least, most):
        if self.chance(0.7):
            return None
        low, high = sorted((self.randint(least, most), self.randint(least, most)))
        return self.choice(((low, high), (low, None), (None, high), (low, high), (low, low)))
