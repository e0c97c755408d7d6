"""Output stages: immutable values that say how an exact sum becomes a result.

Each stage's `reference` method is its definition in plain NumPy. The kernels give the same bits.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from lowp._float_mode import in_default_float_mode
from lowp._spec.checks import (
    CODES,
    INT16,
    INT32,
    INT48,
    INT64,
    check_choice,
    check_dtype,
    check_finite,
    check_integer,
    check_integers,
    check_reals,
    check_scales,
    limits,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

SUM_DTYPES = (np.dtype(np.int32), np.dtype(np.uint32), np.dtype(np.int64))
_MULTIPLIERS = (0, 2**31 - 1)


def _least_shift(rounding: object) -> int:
    return -14 if rounding == "q15" else -30  # q15 rounds off 15 + right_shift bits


def _comparable(value: Any) -> Any:
    """Equal only for the same bits: -0.0 and 0.0 can give different results."""
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    return repr(value) if isinstance(value, float | tuple) else value


class Stage:
    """What all stages share: comparison by value, pickling, and their per-column parameters."""

    dtype: Any
    _per_column: ClassVar[tuple[str, ...]] = ()

    def reference(self, acc: ArrayLike) -> np.ndarray:
        """This stage applied to exact sums, in plain NumPy: slow, and the definition of the result."""
        raise NotImplementedError

    @property
    def _sum_limits(self) -> tuple[int, int]:
        """The sums that this stage takes; any other is an OverflowError."""
        return INT64

    @property
    def _overflow_message(self) -> str:
        return (
            f"a sum does not fit int{self._sum_limits[1].bit_length() + 1}, which output={type(self).__name__} needs; "
            "use Accumulator(np.int64), FloatScale or Dequantize"
        )

    def _checked_sums(self, acc: ArrayLike) -> np.ndarray:
        sums = np.asarray(acc).astype(np.int64, casting="safe")
        low, high = self._sum_limits
        if sums.size and not low <= sums.min() <= sums.max() <= high:
            raise OverflowError(self._overflow_message)
        return sums

    @in_default_float_mode
    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                if name in self._per_column and value.size != 1 and value.ndim != 1:
                    raise ValueError(f"{name} must be a scalar or one per column, shape (N,), not {value.shape}")
                value.flags.writeable = False
                value = value.item() if value.size == 1 else value
            object.__setattr__(self, name, value)

    def _arguments(self) -> dict[str, Any]:
        """The keywords that build this stage again."""
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]

    def _key(self) -> tuple[Any, ...]:
        return type(self), *map(_comparable, self._arguments().values())

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Stage) and self._key() == other._key())

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), **self._arguments()), ()


class CodeStage(Stage):
    """A stage whose results are integer codes, saturated and then clamped."""

    clamp: Any
    rounding: str
    _roundings: ClassVar[tuple[str, ...]]

    def _check_codes(self, dtypes: tuple[np.dtype, ...]) -> None:
        check_choice("rounding", self.rounding, self._roundings)
        self._set(dtype=check_dtype("dtype", self.dtype, dtypes))
        self._set(clamp=_check_clamp(self.clamp, partial(check_integer, bounds=INT64)))

    @property
    def _code_limits(self) -> tuple[int, int]:
        """The lowest and highest result, once both the clamp and the dtype have had their say."""
        least, most = limits(self.dtype)
        low, high = self.clamp or (None, None)
        return (
            least if low is None else min(max(low, least), most),
            most if high is None else min(max(high, least), most),
        )

    def _to_codes(self, values: np.ndarray) -> np.ndarray:
        return np.clip(values, *self._code_limits).astype(self.dtype)


def _check_clamp(clamp: Any, check_bound: Any) -> tuple[Any, Any] | None:
    if clamp is None:
        return None
    if not isinstance(clamp, tuple | list | np.ndarray) or getattr(clamp, "ndim", 1) != 1:
        raise TypeError(f"clamp must be a pair (low, high), where either may be None, not {clamp!r}")
    if len(clamp) != 2:
        raise ValueError(f"clamp must be a pair (low, high), where either may be None, not {clamp!r}")
    low, high = (None if bound is None else check_bound("clamp", bound) for bound in clamp)
    if low is not None and high is not None and low > high:
        raise ValueError(f"clamp must be (low, high) with low <= high, not {clamp!r}")
    return low, high


@in_default_float_mode
def _check_real_bound(name: str, bound: Any) -> float:
    value = check_reals(name, bound)
    if value.size != 1 or np.isnan(value).any():
        raise ValueError(f"each bound of {name} must be one number or None, not {bound!r}")
    return value.item()


def _shift_rounding_up(x: np.ndarray, shift: Any) -> np.ndarray:
    """x / 2**shift to the nearest integer, with ties toward +infinity."""
    return (x + (1 << np.asarray(shift, np.int64) >> 1)) >> shift


def _shift_rounding_away(x: np.ndarray, shift: Any) -> np.ndarray:
    """x / 2**shift to the nearest integer, with ties away from zero."""
    return np.sign(x) * _shift_rounding_up(np.abs(x), shift)


@dataclass(frozen=True, eq=False)
class Accumulator(Stage):
    """The exact sum itself, as int32, uint32 or int64."""

    dtype: Any = np.int32

    def __post_init__(self) -> None:
        self._set(dtype=check_dtype("dtype", self.dtype, SUM_DTYPES))

    def reference(self, acc: ArrayLike) -> np.ndarray:
        return self._checked_sums(acc).astype(self.dtype)

    @property
    def _sum_limits(self) -> tuple[int, int]:
        return limits(self.dtype)

    @property
    def _overflow_message(self) -> str:
        fix = "" if self.dtype == np.int64 else "; use output=Accumulator(np.int64)"
        return f"a sum does not fit {self.dtype}{fix}"


@dataclass(frozen=True, eq=False)
class FixedPoint(CodeStage):
    """Scale by `multiplier / 2**(31 + right_shift)` in integers, as ACL, gemmlowp and LiteRT do."""

    multiplier: Any
    right_shift: Any
    _: KW_ONLY
    zero_point: int = 0
    dtype: Any = np.int8
    clamp: Any = None
    rounding: str = "double"

    _per_column = ("multiplier", "right_shift")
    _roundings = ("double", "double_up", "single", "q15")

    def __post_init__(self) -> None:
        self._check_codes((*CODES, np.dtype(np.int32)))
        self._set(
            multiplier=check_integers("multiplier", self.multiplier, _MULTIPLIERS).values,
            right_shift=check_integers("right_shift", self.right_shift, (_least_shift(self.rounding), 31)).values,
            zero_point=check_integer("zero_point", self.zero_point, INT32 if self.dtype == np.int32 else INT16),
        )

    @property
    def _sum_limits(self) -> tuple[int, int]:
        return INT48 if self.rounding == "q15" else INT32

    @property
    def _q15_multiplier(self) -> np.ndarray:
        return np.minimum((np.asarray(self.multiplier, np.int64) + 2**15) >> 16, 2**15 - 1)

    @classmethod
    @in_default_float_mode
    def from_scale(cls, scale: ArrayLike, **options: Any) -> FixedPoint:
        """The stage nearest to a real `scale`, derived as LiteRT's QuantizeMultiplier does.

        A scale under 2**-32 becomes 0, and one of 2**30 or more (2**14 for q15) becomes the largest there is.
        """
        scales = check_scales("scale", scale, np.float64)
        if scales.size != 1 and scales.ndim != 1:
            raise ValueError(f"scale must be a scalar or one per column, shape (N,), not {scales.shape}")
        fraction, exponent = np.frexp(scales)
        multiplier = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
        carry = multiplier >> 31  # the fraction rounded up to 1
        multiplier, exponent = multiplier >> carry, exponent + carry
        least = _least_shift(options.get("rounding"))
        tiny, huge = exponent < -31, exponent > -least
        multiplier = np.where(tiny, 0, np.where(huge, 2**31 - 1, multiplier))
        return cls(multiplier, np.where(tiny, 0, np.maximum(-exponent, least)), **options)

    def reference(self, acc: ArrayLike) -> np.ndarray:
        sums, shift = self._checked_sums(acc), self.right_shift
        if self.rounding == "single":
            scaled = _shift_rounding_up(sums * self.multiplier, 31 + shift)
        elif self.rounding == "q15":
            scaled = _shift_rounding_up(sums * self._q15_multiplier, 15 + shift)
        else:
            x = np.clip(sums << np.maximum(-shift, 0), *INT32)
            high = _shift_rounding_up(x * self.multiplier, 31)
            shift_right = _shift_rounding_away if self.rounding == "double" else _shift_rounding_up
            scaled = shift_right(high, np.maximum(shift, 0))
        return self._to_codes(scaled + self.zero_point)


@dataclass(frozen=True, eq=False)
class IntegerScale(CodeStage):
    """`(sum + offset) * multiplier / 2**right_shift`: ACL's QUANTIZE_DOWN and gemmlowp's legacy stage."""

    multiplier: Any
    right_shift: Any
    _: KW_ONLY
    offset: Any = 0
    dtype: Any = np.uint8
    clamp: Any = None
    rounding: str = "floor"

    _per_column = ("multiplier", "right_shift", "offset")
    _roundings = ("floor", "nearest")
    _sum_limits = INT32

    def __post_init__(self) -> None:
        self._check_codes(CODES)
        self._set(
            multiplier=check_integers("multiplier", self.multiplier, _MULTIPLIERS).values,
            right_shift=check_integers("right_shift", self.right_shift, (0, 31)).values,
            offset=check_integers("offset", self.offset, INT32).values,
        )

    def reference(self, acc: ArrayLike) -> np.ndarray:
        product = (self._checked_sums(acc) + self.offset) * self.multiplier
        if self.rounding == "floor":
            return self._to_codes(product >> self.right_shift)
        return self._to_codes(_shift_rounding_away(product, self.right_shift))


@dataclass(frozen=True, eq=False)
class FloatScale(CodeStage):
    """Scale in floating point and round, as ONNX Runtime, XNNPACK and FBGEMM do."""

    scale: Any
    _: KW_ONLY
    zero_point: int = 0
    dtype: Any = np.int8
    clamp: Any = None
    rounding: str = "even"

    _per_column = ("scale",)
    _roundings = ("even", "away")

    def __post_init__(self) -> None:
        self._check_codes(CODES)
        self._set(
            scale=check_scales("scale", self.scale, np.float32 if self.rounding == "even" else np.float64),
            zero_point=check_integer("zero_point", self.zero_point, INT16),
        )

    @in_default_float_mode
    def reference(self, acc: ArrayLike) -> np.ndarray:
        sums = self._checked_sums(acc)
        if self.rounding == "even":
            with np.errstate(over="ignore", under="ignore"):
                rounded = np.rint(sums.astype(np.float32) * np.float32(self.scale))
        else:
            fraction, whole = np.modf(sums.astype(np.float64) * self.scale)
            rounded = whole + np.trunc(2 * fraction)
        return self._to_codes(rounded.astype(np.float64) + self.zero_point)


@dataclass(frozen=True, eq=False)
class Dequantize(Stage):
    """float32 results: `float32(sum) * (row_scale * scale) + float_bias`, each step rounded."""

    scale: Any
    _: KW_ONLY
    row_scale: Any = None
    float_bias: Any = None
    clamp: Any = None

    dtype = np.dtype(np.float32)
    _per_column = ("scale", "float_bias")

    def __post_init__(self) -> None:
        self._set(
            scale=check_scales("scale", self.scale),
            row_scale=None if self.row_scale is None else check_scales("row_scale", self.row_scale),
            float_bias=None if self.float_bias is None else check_finite("float_bias", self.float_bias),
            clamp=_check_clamp(self.clamp, _check_real_bound),
        )
        if np.ndim(self.row_scale) > 1 and self.row_scale.shape[-1] != 1:
            raise ValueError(f"row_scale must be a scalar, (M,) or (..., M, 1), not of shape {self.row_scale.shape}")

    @property
    def _real_limits(self) -> tuple[float, float]:
        low, high = self.clamp or (None, None)
        return -np.inf if low is None else low, np.inf if high is None else high

    @in_default_float_mode
    def reference(self, acc: ArrayLike) -> np.ndarray:
        row_scale = np.asarray(1 if self.row_scale is None else self.row_scale, np.float32)
        along_rows = row_scale[:, None] if row_scale.ndim == 1 else row_scale
        with np.errstate(all="ignore"):
            y = self._checked_sums(acc).astype(np.float32) * (along_rows * np.float32(self.scale))
            if self.float_bias is not None:
                y = y + np.float32(self.float_bias)
        return np.clip(y, *np.array(self._real_limits, np.float32))


STAGES = (Accumulator, FixedPoint, IntegerScale, FloatScale, Dequantize)
RAW_SUMS = Accumulator()
