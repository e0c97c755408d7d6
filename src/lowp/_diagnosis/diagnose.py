"""`diagnose`: tries each rounding, alone and with each fault, against what a device gave."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lowp._conv import Conv2d
from lowp._diagnosis import faults, roundings, separate, stage_faults
from lowp._diagnosis.report import Report
from lowp._diagnosis.roundings import ROUNDINGS, Form
from lowp._diagnosis.search import ANY, Cause, Search, forms_of
from lowp._diagnosis.suspect import EXPOSED_BY
from lowp._float_mode import in_default_float_mode
from lowp._layer import Layer
from lowp._spec.checks import as_array, check_scales, limits
from lowp._spec.problem import check_codes
from lowp._spec.stages import CodeStage, IntegerScale, Stage
from lowp._spec.terms import LayerTerms

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

MAX_RESULTS = 2**26
_PLACES_SHOWN, _NEAREST_SHOWN = 5, 3
_SCALE_TOLERANCE = 0.05  # loose enough for a multiplier of 5 bits
_LARGEST_HELD_SCALE = 2**13  # from here up, a stage may have saturated its scale
_NEAR = 0.05  # the share of the results that a near miss may get wrong
_ROWS_PAST_CHANCE = 8  # with fewer, a wrong cause fits some channels by luck


def _wrong_shape(observed: np.ndarray, shape: tuple[int, ...]) -> ValueError:
    return ValueError(f"observed must have the shape of layer(x), {shape}, not {observed.shape}; put its channels last")


def _checked(observed: np.ndarray, layer: Any, x: np.ndarray) -> tuple[LayerTerms, tuple[int, ...]]:
    """Checks the arguments, and gives the layer's terms and the shape of `layer(x)`."""
    if isinstance(layer, Layer):
        check_codes("x", x.dtype)  # the layer would call it `a`
        shape = layer._check(x, None, layer._a_zero_point, layer._stage, None).sizes.shape
    elif isinstance(layer, Conv2d):
        shape = layer._check(x).sizes.shape
    else:
        raise TypeError(f"layer must come from lowp.prepare or lowp.prepare_conv2d, not be a {type(layer).__name__}")
    if observed.dtype.kind not in "iuf":
        raise TypeError(f"observed must hold the device's results as numbers, not {observed.dtype}")
    if sorted(observed.shape) != sorted(shape):
        raise _wrong_shape(observed, shape)
    if not 0 < observed.size <= MAX_RESULTS:
        raise ValueError(f"observed must have from 1 to {MAX_RESULTS} results, not {observed.size}; pass part of x")
    return (LayerTerms.of_product if isinstance(layer, Layer) else LayerTerms.of_convolution)(
        x, layer._arguments()
    ), shape


def _checked_scale(scale: Any, stage: Stage, columns: int) -> np.ndarray | None:
    if scale is None:
        return None
    if not isinstance(stage, CodeStage):
        raise ValueError(f"scale needs a stage that rounds, but the layer's is {type(stage).__name__}; leave it out")
    reals = check_scales("scale", scale, np.float64)
    if reals.size != 1 and reals.shape != (columns,):
        raise ValueError(f"scale must be a scalar or one per column, shape ({columns},), not {reals.shape}")
    _check_scale_is_held(reals.ravel(), stage)
    return reals.reshape(()) if reals.size == 1 else reals


def _check_scale_is_held(reals: np.ndarray, stage: CodeStage) -> None:
    """With another scale, a device that scales wrongly would be reported as one that only rounds differently."""
    real, held = np.broadcast_arrays(reals, np.asarray(roundings.held_scale(stage)))
    step = np.ldexp(1.0, -stage.right_shift) if isinstance(stage, IntegerScale) else 2.0**-31
    is_near = np.abs(real - held) <= _SCALE_TOLERANCE * held + step
    is_saturated = (held >= _LARGEST_HELD_SCALE) & (real > held)
    if (far := np.flatnonzero(~is_near & ~is_saturated)).size:
        raise ValueError(
            f"scale must be the one that the layer's stage stands for, about {held[far[0]]:.6g} in channel {far[0]}, "
            f"not {real[far[0]]:.6g}; pass x_scale * w_scale / y_scale, or leave it out"
        )


def _name(cause: Cause) -> str:
    return "+".join(filter(None, cause)) or "exact sums"


def _described(cause: Cause, search: Search) -> str:
    return f"{_name(cause)} ({values})" if (values := search.values([cause])) else _name(cause)


def _by_channel(causes: list[Cause], search: Search) -> dict[str, list[int]]:
    """A few causes that share the channels between them, as when a kernel's last channels take another path."""
    fits, found = {cause: search.wrong[cause] == 0 for cause in causes}, dict[str, list[int]]()
    left = np.ones_like(next(iter(search.wrong.values())), bool)
    while fits and len(found) < _NEAREST_SHOWN:
        best = max(fits, key=lambda cause: int((fits[cause] & left).sum()))
        if not (fits[best] & left).any():
            break
        found[_described(best, search)] = np.flatnonzero(fits[best] & left).tolist()
        left = left & ~fits[best]
    return found


def _advice(fitting: list[Cause], forms: Mapping[str, list[Form]], stage: Stage, columns: int) -> list[str]:
    rivals = {rounding: forms[rounding] for rounding, _ in fitting}
    rival_faults, advice = list(dict.fromkeys(fault for _, fault in fitting)), list[str]()
    if len(rivals) > 1 and isinstance(stage, CodeStage):
        advice += separate.roundings_apart(rivals, stage, columns)
    if len(rival_faults) > 1:
        advice += [f"for {fault}: {EXPOSED_BY[fault]}" for fault in rival_faults if fault]
    return advice


def _summary(fitting: list[Cause]) -> str:
    names = []
    for fault in dict.fromkeys(fault for _, fault in fitting):
        some = [cause for cause in fitting if cause[1] == fault]
        names += [_name(("any rounding", fault))] if len(some) == len(ROUNDINGS) else [*map(_name, some)]
    return ", ".join(names)


def _counts(found: np.ndarray, expected: np.ndarray, too_wide: int) -> str:
    errors = (found.astype(float) - expected)[found != expected]
    refusal = f" layer(x) raises OverflowError, as {too_wide:,} sums do not fit its stage." if too_wide else ""
    if not errors.size:
        return f"All {found.size:,} results are as expected.{refusal}"
    return (
        f"{errors.size:,} of {found.size:,} results differ, by at most {np.abs(errors).max():.10g}: "
        f"{(errors > 0).sum():,} too high and {(errors < 0).sum():,} too low.{refusal}"
    )


def _signedness_remark(found: np.ndarray, dtype: np.dtype) -> str:
    """A dump of bits is easily read with the wrong signedness, and then no arithmetic fits it."""
    if dtype.kind == "f" or dtype.itemsize > 4:
        return ""
    twin = np.dtype(f"{'u' if dtype.kind == 'i' else 'i'}{dtype.itemsize}")
    fits_own, fits_twin = (low <= found.min() and found.max() <= high for low, high in map(limits, (dtype, twin)))
    if fits_own or not fits_twin:
        return ""
    return f"observed fits {twin} but not the layer's {dtype}. If it holds raw bits, pass observed.astype(np.{dtype})."


def _is_near(cause: Cause, wrong: Mapping[Cause, np.ndarray], results: int) -> bool:
    """A fault must also account for most of what its rounding alone gets wrong, or it may only be lucky."""
    (rounding, fault), count = cause, wrong[cause].sum()
    return count <= _NEAR * results and (not fault or 2 * count < wrong[rounding, ""].sum())


@in_default_float_mode
def diagnose(observed: ArrayLike, layer: Layer | Conv2d, x: ArrayLike, *, scale: ArrayLike | None = None) -> Report:
    """Compares what a device gave for `x` with `layer(x)`, and names each arithmetic that gives all of it.

    `scale` is the real scale, where the layer's stage holds only a multiplier.
    """
    given = as_array("observed", observed)
    terms, shape = _checked(given, layer, as_array("x", x))
    stage = stage_faults.by_row(layer._stage, terms.shape)
    scale = _checked_scale(scale, stage, terms.shape[-1])
    sums = faults.exact_sums(terms)
    found, forms = given.reshape(sums.shape), forms_of(stage, scale, np.arange(len(sums)))
    low, high = stage._sum_limits
    too_wide = np.count_nonzero((sums < low) | (sums > high))
    with np.errstate(all="ignore"):
        if too_wide:  # the stage's own definition would refuse these sums
            expected = forms[roundings.own_rounding(stage) if isinstance(stage, CodeStage) else ANY][0](sums)
        else:
            expected = stage.reference(sums)
        search = Search(found, expected, terms, sums, stage, scale)
        wrong = search.wrong
        ranked = sorted(wrong, key=lambda cause: wrong[cause].sum())
        fitting = [cause for cause in ranked if not wrong[cause].any()]
        if given.shape != shape and not any(fault == "layout" for _, fault in fitting):
            raise _wrong_shape(given, shape)
        near = [cause for cause in ranked[len(fitting) :] if _is_near(cause, wrong, found.size)]
        by_fault = {fault: search.values([cause for cause in fitting if cause[1] == fault]) for _, fault in fitting}
        differing = np.flatnonzero(found != expected)
        return Report(
            exact=not too_wide and not differing.size,
            causes=[_name((name, fault)) for one, fault in fitting for name in ([one] if one else ROUNDINGS)],
            _summary=_summary(fitting),
            _values={fault: values for fault, values in by_fault.items() if values},
            _counts=_counts(found, expected, int(too_wide)),
            _places=[
                ([*map(int, np.unravel_index(i, shape))], found.flat[i], expected.flat[i], sums.flat[i])
                for i in differing[:_PLACES_SHOWN]
            ],
            _nearest=[(_name(cause), wrong[cause].sum(), search.values([cause])) for cause in near[:_NEAREST_SHOWN]],
            _by_channel=_by_channel(list(wrong) if len(sums) >= _ROWS_PAST_CHANCE else near, search),
            _remark=_signedness_remark(found, np.dtype(stage.dtype)),
            _advice=_advice(fitting, forms, stage, terms.shape[-1]),
        )
