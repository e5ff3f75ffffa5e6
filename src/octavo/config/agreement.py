"""Where a QConfig and a back end agree, and in words why they do not.

A refusal here is a phrase that follows the back end's name.
"""

import math
from collections.abc import Sequence

import numpy as np

from octavo.config.backend import DTypeConfig, DTypeWithConstraints
from octavo.config.qconfig import QConfig
from octavo.observers.base import Observer
from octavo.observers.min_max import MinMaxObserver
from octavo.observers.uncalibrated import DynamicObserver, FixedObserver
from octavo.tensor.dtypes import qint8, quint8
from octavo.tensor.qparams import symmetric_zero_point

# Far below any useful scale, yet a product of two such scales is still a normal float32.
SMALLEST_DEFAULT_SCALE = 2.0**-50


def precision_of(dtypes: DTypeConfig, weighted: bool) -> str:
    if weighted and not dtypes.weight:
        return "float"
    narrow = (dtypes.weight, dtypes.input) if dtypes.is_dynamic else (dtypes.weight,)
    reads_bytes = dtypes.input is not None and dtypes.input.dtype.bits == 8
    if dtypes.accumulator and reads_bytes and all(map(_has_seven_bits, narrow)):
        return "int7"
    if dtypes.input:
        return f"int{dtypes.input.dtype.bits}"
    return "weight-int8" if weighted else "float"


def _has_seven_bits(limits: DTypeWithConstraints | None) -> bool:
    return limits is not None and -64 <= limits.quant_range[0] < limits.quant_range[1] < 64


def input_constraints(dtypes: DTypeConfig) -> DTypeWithConstraints | None:
    """Dynamic rows are signed. A back end that wants them in quint8 adds 128."""
    limits = dtypes.input
    if not (limits and dtypes.is_dynamic and limits.dtype is quint8):
        return limits
    low, high = limits.quant_range
    half = (high - low) // 2
    return DTypeWithConstraints(
        dtype=qint8, quant_min_lower_bound=-half, quant_max_upper_bound=half
    )


def default_qconfig(dtypes: DTypeConfig) -> QConfig:
    """Min/max observers that meet the constraints of `dtypes`."""
    activation: Observer | None = None
    if (limits := input_constraints(dtypes)) and dtypes.is_dynamic:
        low, high = limits.quant_range
        activation = DynamicObserver(dtype=limits.dtype, quant_max=min(-low, high))
    elif limits:
        activation = _default_observer(limits)
    weight, output = dtypes.weight, dtypes.output
    return QConfig(
        activation=activation,
        weight=_default_observer(weight, symmetric=True, axis=0) if weight else None,
        output_activation=_default_observer(output) if output else None,
    )


def agree(qconfig: QConfig, offers: Sequence[DTypeConfig], weighted: bool) -> DTypeConfig | str:
    """The first offer that `qconfig` meets, or the refusal of the offer that comes closest."""
    offers = [offer for offer in offers if precision_of(offer, weighted) != "float"]
    if not offers:
        return "lists no quantized dtypes for it. Add a DTypeConfig to its pattern."
    wanted = _mode(qconfig.activation is not None, qconfig.is_dynamic)
    alike = [offer for offer in offers if _offered_mode(offer) == wanted]
    if not alike:
        modes = " or ".join(dict.fromkeys(map(_offered_mode, offers)))
        template = default_qconfig(offers[0]).activation
        call = template and f"{type(template).__name__}(dtype={template.dtype})"
        return f"runs it {modes}, but its QConfig is {wanted}. Set activation={call}."
    verdicts = [(_refusals(qconfig, offer, weighted), offer) for offer in alike]
    refusals, offer = min(verdicts, key=lambda verdict: len(verdict[0]))
    return " It also ".join(dict.fromkeys(refusals)) or offer


def violations(observer: Observer, limits: DTypeWithConstraints, role: str) -> list[str]:
    """Each constraint that `observer` could break, whatever the data."""
    where = f"on the {role} observer."
    if observer.dtype is not limits.dtype:
        return [
            f"needs {limits.dtype} {role}s, but its QConfig gives {observer.dtype}. "
            f"Set dtype={limits.dtype} {where}"
        ]
    found = []
    if observer.axis not in ((None, 0) if role == "weight" else (None,)):
        fix = "axis=0 (the output channels) or axis=None" if role == "weight" else "axis=None"
        found.append(
            f"cannot sum {role}s with scales along axis {observer.axis}. Set {fix} {where}"
        )
    low, high = limits.quant_range
    if observer.quant_min < low:
        found.append(
            f"needs integers of at least {low} (quant_min_lower_bound), but its QConfig allows "
            f"{observer.quant_min}. Set quant_min={low} {where}"
        )
    if observer.quant_max > high:
        found.append(
            f"needs integers of at most {high} (quant_max_upper_bound), but its QConfig allows "
            f"{observer.quant_max}. Set quant_max={high} {where}"
        )
    if (least := limits.scale_min_lower_bound) and np.float32(observer.eps) < np.float32(least):
        setting = "scale" if observer.known_scale else "eps"
        found.append(
            f"needs scales of at least {show_scale(least)} (scale_min_lower_bound), but its "
            f"QConfig allows {observer.eps:.2g}. Set {setting}={_scale_code(least)} {where}"
        )
    if (most := limits.scale_max_upper_bound) and np.float32(observer.eps) > np.float32(most):
        found.append(
            f"needs scales of at most {show_scale(most)} (scale_max_upper_bound), but its "
            f"QConfig's smallest is {observer.eps:.2g}. Lower it {where}"
        )
    return found + _exact_violations(observer, limits, role)


def show_scale(scale: float) -> str:
    mantissa, exponent = math.frexp(scale)
    return f"2^{exponent - 1}" if mantissa == 0.5 and scale < 0.1 else repr(scale)


def _scale_code(scale: float) -> str:
    return show_scale(scale).replace("^", "**")


def _exact_violations(observer: Observer, limits: DTypeWithConstraints, role: str) -> list[str]:
    scale, zero_point = limits.scale_exact_match, limits.zero_point_exact_match
    fixed = (
        f"Make the {role} observer FixedObserver(scale={_scale_code(scale) if scale else '...'}, "
        f"zero_point={'...' if zero_point is None else zero_point}, dtype={limits.dtype})."
    )
    if scale and np.float32(observer.known_scale or 0) != np.float32(scale):
        return [f"needs a scale of exactly {show_scale(scale)} (scale_exact_match). {fixed}"]
    if zero_point is not None and observer.known_zero_point != zero_point:
        middle = symmetric_zero_point(observer.dtype, observer.quant_min, observer.quant_max)
        easy = middle == zero_point and not observer.known_scale
        fix = f"Set symmetric=True on the {role} observer." if easy else fixed
        return [f"needs a zero point of exactly {zero_point} (zero_point_exact_match). {fix}"]
    return []


def _refusals(qconfig: QConfig, offer: DTypeConfig, weighted: bool) -> list[str]:
    output_role = "output_activation" if qconfig.output_activation else "activation"
    found = []
    for role, observer, limits in (
        ("activation", qconfig.activation, input_constraints(offer)),
        ("weight", qconfig.weight, offer.weight if weighted else None),
        (output_role if qconfig.output else "output_activation", qconfig.output, offer.output),
    ):
        if limits and observer:
            found += violations(observer, limits, role)
        elif limits:
            found.append(f"needs {limits.dtype} {role}s. Set {role}= in its QConfig.")
    if offer.accumulator and qconfig.weight and qconfig.weight.known_scale:
        found.append("may raise weight scales to meet its accumulator bounds. Do not fix them.")
    return found


def _mode(has_input: bool, dynamic: bool) -> str:
    return "dynamic" if dynamic else "static" if has_input else "weight-only"


def _offered_mode(offer: DTypeConfig) -> str:
    return _mode(offer.input is not None, offer.is_dynamic)


def _default_observer(
    limits: DTypeWithConstraints, symmetric: bool = False, axis: int | None = None
) -> Observer:
    dtype, (low, high) = limits.dtype, limits.quant_range
    zero_point = limits.zero_point_exact_match
    if limits.scale_exact_match:
        if zero_point is None:
            zero_point = symmetric_zero_point(dtype, low, high)
        return FixedObserver(
            scale=limits.scale_exact_match,
            zero_point=zero_point,
            dtype=dtype,
            quant_min=low,
            quant_max=high,
        )
    symmetric = symmetric or zero_point is not None or dtype.bits > 8
    if symmetric and low < 0 < high:
        high = min(-low, high)
        low = -high
    eps = limits.scale_min_lower_bound or SMALLEST_DEFAULT_SCALE
    return MinMaxObserver(
        dtype=dtype, symmetric=symmetric, axis=axis, quant_min=low, quant_max=high, eps=eps
    )
