"""`diagnose`: tries each rounding, alone and with each fault, against what a device gave."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from lowp._conv import Conv2d
from lowp._diagnosis import faults, roundings, separate
from lowp._diagnosis.report import Report
from lowp._diagnosis.roundings import ROUNDINGS, Form
from lowp._diagnosis.terms import Terms
from lowp._float_mode import in_default_float_mode
from lowp._layer import Layer
from lowp._spec.checks import as_array, check_scales, limits
from lowp._spec.problem import check_codes
from lowp._spec.stages import CodeStage, Dequantize, IntegerScale, Stage

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

MAX_RESULTS = 2**26
_PLACES_SHOWN, _NEAREST_SHOWN = 5, 3
_SCALE_TOLERANCE = 0.05  # loose enough for a multiplier of 5 bits
_LARGEST_HELD_SCALE = 2**13  # from here up, a stage may have saturated its scale
_ANY = ""  # the rounding of a stage that has none
_Cause = tuple[str, str]  # a rounding, and a fault or ""


def _checked(observed: np.ndarray, layer: Any, x: np.ndarray) -> Terms:
    if isinstance(layer, Layer):
        check_codes("x", x.dtype)  # the layer would call it `a`
        shape = layer._check(x, None, layer._a_zero_point, layer._stage, None).sizes.shape
    elif isinstance(layer, Conv2d):
        shape = layer._check(x).sizes.shape
    else:
        raise TypeError(f"layer must come from lowp.prepare or lowp.prepare_conv2d, not be a {type(layer).__name__}")
    if observed.dtype.kind not in "iuf":
        raise TypeError(f"observed must hold the device's results as numbers, not {observed.dtype}")
    if observed.shape != shape:
        raise ValueError(
            f"observed must have the shape of layer(x), {shape}, not {observed.shape}; put its channels last"
        )
    if not 0 < observed.size <= MAX_RESULTS:
        raise ValueError(f"observed must have from 1 to {MAX_RESULTS} results, not {observed.size}; pass part of x")
    return (Terms.of_product if isinstance(layer, Layer) else Terms.of_convolution)(x, layer._arguments())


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


def _forms(stage: Stage, scale: np.ndarray | None, shape: tuple[int, ...]) -> dict[str, list[Form]]:
    if isinstance(stage, CodeStage):
        return {rounding: roundings.forms(rounding, stage, scale) for rounding in ROUNDINGS}
    if isinstance(stage, Dequantize):
        return {_ANY: [lambda sums: stage.reference(sums.reshape(shape)).reshape(sums.shape)]}
    return {_ANY: [lambda sums: sums]}


def _count_wrong(
    observed: np.ndarray, terms: Terms, exact: np.ndarray, forms: Mapping[str, list[Form]], stage: Stage
) -> dict[_Cause, np.ndarray]:
    """How many results each cause gets wrong in each column. A fault is listed only where it helps."""
    scale_is_shared = np.ndim(roundings.held_scale(stage)) == 0  # type: ignore[arg-type]

    def count(rounding: str, sums: np.ndarray) -> np.ndarray:
        counts = np.array([(form(sums) != observed).sum(axis=0) for form in forms[rounding]])
        return counts[counts.sum(axis=1).argmin()] if scale_is_shared else counts.min(axis=0)

    wrong = {(rounding, ""): count(rounding, exact) for rounding in forms}
    failing = [rounding for rounding in forms if wrong[rounding, ""].any()]
    if not failing:
        return wrong
    register = np.dtype(np.uint32 if stage.dtype == np.uint32 else np.int32)
    for fault, sums in faults.faulty_sums(terms, exact, register):
        if np.array_equal(sums, exact):
            continue
        for rounding in failing:
            counts = count(rounding, sums)
            if counts.sum() < wrong.get((rounding, fault), wrong[rounding, ""]).sum():
                wrong[rounding, fault] = counts
    return wrong


def _name(cause: _Cause) -> str:
    return "+".join(filter(None, cause)) or "exact sums"


def _by_channel(wrong: Mapping[_Cause, np.ndarray]) -> dict[str, list[int]]:
    """A few causes that share the channels between them, as when a kernel's last channels take another path."""
    fits, found = {cause: counts == 0 for cause, counts in wrong.items()}, dict[str, list[int]]()
    left = np.ones_like(next(iter(fits.values())))
    while len(found) < _NEAREST_SHOWN:
        best = max(fits, key=lambda cause: int((fits[cause] & left).sum()))
        if not (fits[best] & left).any():
            break
        found[_name(best)] = np.flatnonzero(fits[best] & left).tolist()
        left = left & ~fits[best]
    return found


def _advice(fitting: list[_Cause], forms: Mapping[str, list[Form]], stage: Stage, columns: int) -> list[str]:
    rivals = {rounding: forms[rounding] for rounding, _ in fitting}
    rival_faults, advice = list(dict.fromkeys(fault for _, fault in fitting)), list[str]()
    if len(rivals) > 1 and isinstance(stage, CodeStage):
        advice += separate.roundings_apart(rivals, stage, columns)
    if len(rival_faults) > 1:
        advice += [f"for {fault}: {faults.EXPOSED_BY[fault]}" for fault in rival_faults if fault]
    return advice


def _summary(fitting: list[_Cause]) -> str:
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


@in_default_float_mode
def diagnose(observed: ArrayLike, layer: Layer | Conv2d, x: ArrayLike, *, scale: ArrayLike | None = None) -> Report:
    """Compares what a device gave for `x` with `layer(x)`, and names each arithmetic that gives all of it.

    `scale` is the real scale, where the layer's stage holds only a multiplier.
    """
    given = as_array("observed", observed)
    terms, stage = _checked(given, layer, as_array("x", x)), layer._stage
    forms = _forms(stage, _checked_scale(scale, stage, terms.shape[-1]), terms.shape)
    sums = faults.exact_sums(terms)
    found = given.reshape(sums.shape)
    low, high = stage._sum_limits
    too_wide = np.count_nonzero((sums < low) | (sums > high))
    with np.errstate(all="ignore"):
        if too_wide:  # the stage's own definition would refuse these sums
            expected = forms[roundings.own_rounding(stage) if isinstance(stage, CodeStage) else _ANY][0](sums)
        else:
            expected = stage.reference(sums.reshape(terms.shape)).reshape(sums.shape)
        wrong = _count_wrong(found, terms, sums, forms, stage)
        ranked = sorted(wrong, key=lambda cause: wrong[cause].sum())
        fitting = [cause for cause in ranked if not wrong[cause].any()]
        differing = np.flatnonzero(found != expected)
        return Report(
            exact=not too_wide and not differing.size,
            causes=[_name((name, fault)) for one, fault in fitting for name in ([one] if one else ROUNDINGS)],
            _summary=_summary(fitting),
            _counts=_counts(found, expected, int(too_wide)),
            _places=[
                ([*map(int, np.unravel_index(i, given.shape))], found.flat[i], expected.flat[i], sums.flat[i])
                for i in differing[:_PLACES_SHOWN]
            ],
            _nearest=[(_name(cause), wrong[cause].sum()) for cause in ranked[len(fitting) :][:_NEAREST_SHOWN]],
            _by_channel=_by_channel(wrong),
            _remark=_signedness_remark(found, np.dtype(stage.dtype)),
            _advice=_advice(fitting, forms, stage, terms.shape[-1]),
        )
