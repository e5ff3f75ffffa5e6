"""Converting torch.ao's configuration objects. They are only read: torch.ao is never imported."""

import warnings
from dataclasses import fields, replace
from typing import Any

import torch

from octavo.config.backend import (
    BackendConfig,
    BackendPatternConfig,
    DTypeConfig,
    DTypeWithConstraints,
    ObservationType,
)
from octavo.config.operators import find_op_name, spell
from octavo.config.qconfig import DEFAULT, QConfig, QConfigMapping, Request
from octavo.errors import OctavoError
from octavo.observers.base import Observer
from octavo.observers.histogram import L2Observer
from octavo.observers.min_max import MinMaxObserver, MovingAverageObserver
from octavo.observers.uncalibrated import DynamicObserver, FixedObserver
from octavo.tensor.dtypes import as_qdtype, qint8, qint16

_OBSERVERS: dict[str, type[Observer]] = {
    "MinMaxObserver": MinMaxObserver,
    "PerChannelMinMaxObserver": MinMaxObserver,
    "MovingAverageMinMaxObserver": MovingAverageObserver,
    "MovingAveragePerChannelMinMaxObserver": MovingAverageObserver,
    "HistogramObserver": L2Observer,
}
# For these ops torch.ao's fixed parameters describe the output, not the input.
_BOUNDED_OUTPUTS = {"sigmoid", "hardsigmoid", "tanh", "softmax"}
# Capture leaves no such op, so a pattern for one has nothing to match.
_VANISHING = {"Identity", "RNNCell", "shape", "resize_"}


def from_torch_ao(config: Any) -> Any:
    """Octavo's form of a torch.ao BackendConfig, QConfig or QConfigMapping."""
    converters = {"BackendConfig": _backend, "QConfig": _qconfig, "QConfigMapping": _mapping}
    for base in type(config).__mro__:
        if _is_torch_ao(base) and base.__name__ in converters:
            return converters[base.__name__](config)
    raise OctavoError(
        f"from_torch_ao was given a {type(config).__module__}.{type(config).__name__}, "
        "but converts torch.ao's BackendConfig, QConfig and QConfigMapping."
    )


def _is_torch_ao(op: object) -> bool:
    return isinstance(op, type) and op.__module__.startswith("torch.ao.")


def _qconfig(qconfig: Any) -> QConfig:
    activation, weight = (factory and factory() for factory in qconfig)
    return QConfig(activation=_observer(activation), weight=_observer(weight))


def _observer(old: Any) -> Observer | None:
    old = getattr(old, "activation_post_process", old)  # A FakeQuantize holds its observer.
    if getattr(old, "dtype", None) in (None, torch.float32) or spell(type(old)) == "NoopObserver":
        return None
    kind = type(old).__name__ if _is_torch_ao(type(old)) else None
    dtype = as_qdtype(old.dtype)
    if getattr(old, "is_dynamic", False):
        low = dtype.min if old.quant_min is None else old.quant_min
        high = dtype.max if old.quant_max is None else old.quant_max
        return DynamicObserver(
            dtype=qint8 if dtype.bits == 8 else qint16, quant_max=(high - low) // 2
        )
    if kind != "FixedQParamsObserver" and kind not in _OBSERVERS:
        raise OctavoError(
            f"{type(old).__name__} has no counterpart in Octavo. Use one of Octavo's observers, "
            "or subclass octavo.Observer."
        )
    settings = {"dtype": dtype, "quant_min": old.quant_min, "quant_max": old.quant_max}
    if kind == "FixedQParamsObserver":
        return FixedObserver(scale=old.scale.item(), zero_point=old.zero_point.item(), **settings)
    if hasattr(old, "averaging_constant"):
        settings["averaging_constant"] = old.averaging_constant
    symmetric, axis = "symmetric" in str(old.qscheme), getattr(old, "ch_axis", None)
    return _OBSERVERS[kind](symmetric=symmetric, axis=axis, eps=old.eps.item(), **settings)


def _request(qconfig: Any, op: object = None) -> Request:
    if qconfig is None:
        return None
    if type(qconfig.activation and qconfig.activation()).__name__ == "ReuseInputObserver":
        return DEFAULT
    new = _qconfig(qconfig)
    if isinstance(new.activation, FixedObserver) and find_op_name(op) in _BOUNDED_OUTPUTS:
        activation = MinMaxObserver(dtype=new.activation.dtype)
        return replace(new, activation=activation, output_activation=new.activation)
    return new


def _mapping(mapping: Any) -> QConfigMapping:
    def table(entries: dict[Any, Any]) -> dict[Any, Request]:
        return {key: _request(qconfig) for key, qconfig in entries.items()}

    return QConfigMapping(
        global_qconfig=_request(mapping.global_qconfig),
        object_type={op: _request(each, op) for op, each in mapping.object_type_qconfigs.items()},
        module_name_regex=table(mapping.module_name_regex_qconfigs),
        module_name=table(mapping.module_name_qconfigs),
        call_index=table(mapping.module_name_object_type_order_qconfigs),
        allow_absent_types=True,
    )


def _backend(backend: Any) -> BackendConfig:
    by_pattern = {old.pattern: old for old in backend.configs}
    fused_modules = {old.fused_module for old in backend.configs}
    configs, lost = [], []
    for old in backend.configs:
        ops = _forward_order(old._pattern_complex_format) if old.pattern is None else old.pattern
        ops = ops if isinstance(ops, tuple) else (ops,)
        # A fused or QAT module only stands in for a pattern that is listed as well.
        stands_in = old.pattern in fused_modules or ".qat." in getattr(ops[0], "__module__", "")
        if (old.pattern is not None and stands_in) or spell(ops[0]) in _VANISHING:
            continue
        if not old.dtype_configs and old.fused_module:
            old = by_pattern.get(old.fused_module, old)
        try:
            configs.append(_pattern(ops, old))
        except OctavoError:
            lost.append(f"({', '.join(map(spell, ops))})")
    if lost:
        warnings.warn(
            f"These patterns have no counterpart and were left out: {', '.join(lost)}. "
            "Add each as the plain ops that it calls.",
            stacklevel=3,
        )
    return BackendConfig(name=backend.name, configs=list(dict.fromkeys(configs)))


def _forward_order(nested: Any) -> tuple[Any, ...]:
    """Unroll `(last op, *its operands)` along the first operand that is no wildcard."""
    if not isinstance(nested, tuple):
        return () if spell(nested) == "MatchAllNode" else (nested,)
    return (*next(filter(None, map(_forward_order, nested[1:])), ()), nested[0])


def _pattern(ops: tuple[Any, ...], old: Any) -> BackendPatternConfig:
    if any(map(_is_torch_ao, ops)):
        raise OctavoError("Capture leaves none of torch.ao's own modules.")
    offers = (_dtypes(each, find_op_name(ops[0]) in _BOUNDED_OUTPUTS) for each in old.dtype_configs)
    return BackendPatternConfig(
        pattern=ops,
        dtype_configs=[offer for offer in offers if offer],
        observation_type=ObservationType[old.observation_type.name],
    )


def _dtypes(old: Any, bounded_output: bool) -> DTypeConfig | None:
    """None for dtypes that Octavo does not quantize to, such as float16 and four bits."""
    try:
        input_dtype = _constraints(old.input_dtype_with_constraints)
        if bounded_output and input_dtype:
            input_dtype = replace(input_dtype, scale_exact_match=None, zero_point_exact_match=None)
        return DTypeConfig(
            input_dtype=input_dtype,
            output_dtype=_constraints(old.output_dtype_with_constraints),
            weight_dtype=_constraints(old.weight_dtype_with_constraints),
            bias_dtype=old.bias_dtype,
            is_dynamic=bool(old.is_dynamic),
        )
    except OctavoError:
        return None


def _constraints(old: Any) -> DTypeWithConstraints | None:
    if old.dtype in (None, torch.float32):
        return None
    return DTypeWithConstraints(
        **{x.name: getattr(old, x.name) for x in fields(DTypeWithConstraints)}
    )
