"""What a back end can run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum
from typing import Any

import torch

from octavo.config.operators import WEIGHTED, op_name
from octavo.errors import OctavoError
from octavo.tensor.dtypes import QDType, as_qdtype, qint32
from octavo.tensor.qparams import as_integer, checked_range, checked_scale

_FLOAT = (None, torch.float32, "float32")
_ROLES = ("input_dtype", "output_dtype", "weight_dtype", "bias_dtype")
_SCALE_CONSTRAINTS = ("scale_min_lower_bound", "scale_max_upper_bound", "scale_exact_match")


class ObservationType(Enum):
    OUTPUT_USE_DIFFERENT_OBSERVER_AS_INPUT = "different"
    OUTPUT_SHARE_OBSERVER_WITH_INPUT = "share"
    INPUT_OUTPUT_NOT_OBSERVED = "none"


@dataclass(frozen=True, kw_only=True)
class DTypeWithConstraints:
    """A quantized dtype, and the parameters that the hardware accepts for it."""

    dtype: QDType
    quant_min_lower_bound: int | None = None
    quant_max_upper_bound: int | None = None
    scale_min_lower_bound: float | None = None
    scale_max_upper_bound: float | None = None
    scale_exact_match: float | None = None
    zero_point_exact_match: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", as_qdtype(self.dtype))
        for constraint in fields(self)[1:]:
            name, value = constraint.name, getattr(self, constraint.name)
            if value is not None:
                check = checked_scale if name in _SCALE_CONSTRAINTS else as_integer
                object.__setattr__(self, name, check(value, name))
        low, high = self.quant_range
        scales = [self.scale_min_lower_bound, self.scale_exact_match, self.scale_max_upper_bound]
        given = [scale for scale in scales if scale is not None]
        zero_point = self.zero_point_exact_match
        if given != sorted(given) or not (zero_point is None or low <= zero_point <= high):
            raise OctavoError(f"No parameters can meet {self}: its constraints exclude each other.")

    @property
    def quant_range(self) -> tuple[int, int]:
        return checked_range(self.dtype, self.quant_min_lower_bound, self.quant_max_upper_bound)


@dataclass(frozen=True, kw_only=True)
class AccumulatorBounds:
    """Limits on the integers under which a kernel's 16-bit sums cannot overflow.

    `pair_sum` bounds `|w0 + w1|` for neighbouring weights. The others bound the Euclidean norm
    of each group of 16 weights, and of 16 dynamically quantized activations.
    """

    pair_sum: int
    weight_group_norm: int
    activation_group_norm: int | None = None

    def __post_init__(self) -> None:
        for bound in fields(self):
            value = getattr(self, bound.name)
            if value is not bound.default and as_integer(value, bound.name) < 3:
                raise OctavoError(f"{bound.name} is {value}, but rounding alone needs 3 or more.")


@dataclass(frozen=True, kw_only=True)
class DTypeConfig:
    """One combination of dtypes that a pattern runs in.

    Each is a quantized dtype, a `DTypeWithConstraints`, or `torch.float32` (also when left out).
    """

    input_dtype: Any = torch.float32
    output_dtype: Any = torch.float32
    weight_dtype: Any = torch.float32
    bias_dtype: Any = torch.float32
    is_dynamic: bool = False
    accumulator: AccumulatorBounds | None = None

    def __post_init__(self) -> None:
        for role in _ROLES:
            dtype = getattr(self, role)
            if dtype in _FLOAT:
                object.__setattr__(self, role, torch.float32)
            elif not isinstance(dtype, DTypeWithConstraints):
                object.__setattr__(self, role, as_qdtype(dtype))
        if self.is_dynamic not in (True, False, None):
            raise OctavoError(f"is_dynamic is {self.is_dynamic!r}, but must be True or False.")
        if self.weight and self.weight.dtype.bits != 8:
            raise OctavoError(f"weight_dtype is {self.weight.dtype}, but must be qint8 or quint8.")
        if self.bias_dtype not in (torch.float32, qint32):
            raise OctavoError(f"bias_dtype is {self.bias_dtype}, but must be float32 or qint32.")
        if self.bias_dtype is qint32 and (self.is_dynamic or not self.input):
            raise OctavoError("A qint32 bias needs a static input scale. Set bias_dtype=float32.")
        if self.is_dynamic and (
            not self.input
            or self.input.dtype is qint32
            or any(getattr(self.input, name) for name in _SCALE_CONSTRAINTS)
        ):
            raise OctavoError(
                "A dynamic DTypeConfig needs an 8-bit or 16-bit input_dtype with no constraint "
                "on its scale, which is chosen as the model runs."
            )
        if not isinstance(self.accumulator, AccumulatorBounds | None):
            raise OctavoError(f"accumulator must be AccumulatorBounds, not {self.accumulator!r}.")

    @property
    def input(self) -> DTypeWithConstraints | None:
        """The input's constraints, or None if it is float. Likewise `output` and `weight`."""
        return _constraints(self.input_dtype)

    @property
    def output(self) -> DTypeWithConstraints | None:
        return _constraints(self.output_dtype)

    @property
    def weight(self) -> DTypeWithConstraints | None:
        return _constraints(self.weight_dtype)


@dataclass(frozen=True, kw_only=True)
class BackendPatternConfig:
    """An op, or a tuple of ops in forward order, that the back end runs as one.

    Without a QConfig from the user, the first of `dtype_configs` is used.
    """

    pattern: Any = field(compare=False)
    dtype_configs: Sequence[DTypeConfig] = ()
    observation_type: ObservationType = ObservationType.OUTPUT_USE_DIFFERENT_OBSERVER_AS_INPUT
    ops: tuple[str, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        ops = tuple(map(op_name, self.members))
        if not ops or WEIGHTED.intersection(ops[1:]):
            raise OctavoError(
                f"The pattern {ops} must hold at least one op, and only its first may have "
                "weights. Write it in forward order, and give each weighted op its own pattern."
            )
        if not isinstance(self.observation_type, ObservationType):
            raise OctavoError(f"{self.observation_type!r} is not an octavo.ObservationType.")
        object.__setattr__(self, "ops", ops)
        _freeze(self, "dtype_configs", DTypeConfig)

    @property
    def members(self) -> tuple[Any, ...]:
        """The ops as they were spelled."""
        return tuple(self.pattern) if isinstance(self.pattern, tuple | list) else (self.pattern,)


@dataclass(frozen=True, kw_only=True)
class BackendConfig:
    name: str = ""
    configs: Sequence[BackendPatternConfig] = ()

    def __post_init__(self) -> None:
        _freeze(self, "configs", BackendPatternConfig)

    def to_dict(self) -> dict[str, Any]:
        """Plain data: strings, numbers, lists and dicts."""
        return _plain(self)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "BackendConfig":
        try:
            return cls(**{**data, "configs": [_pattern_from(each) for each in data["configs"]]})
        except (KeyError, TypeError) as error:
            raise OctavoError(
                f"This is not the data of a BackendConfig ({type(error).__name__}: {error}). "
                "It needs the keys that BackendConfig.to_dict writes."
            ) from error

    @classmethod
    def from_json(cls, text: str | bytes) -> "BackendConfig":
        try:
            return cls.from_dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise OctavoError(
                f"A BackendConfig cannot be read: it is not JSON ({error})."
            ) from error


def _constraints(dtype: Any) -> DTypeWithConstraints | None:
    if isinstance(dtype, QDType):
        return DTypeWithConstraints(dtype=dtype)
    return None if dtype is torch.float32 else dtype


def _freeze(config: object, name: str, kind: type) -> None:
    items = getattr(config, name)
    if not isinstance(items, Sequence) or not all(isinstance(item, kind) for item in items):
        raise OctavoError(
            f"{type(config).__name__}'s {name} must be a list of octavo.{kind.__name__}."
        )
    object.__setattr__(config, name, tuple(items))


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        data = {each.name: getattr(value, each.name) for each in fields(value) if each.init}
        if isinstance(value, BackendPatternConfig):
            data["pattern"] = value.ops
        return {name: _plain(item) for name, item in data.items() if item is not None}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Enum):
        return value.name
    return "float32" if value is torch.float32 else value


def _pattern_from(data: dict[str, Any]) -> BackendPatternConfig:
    data = {**data, "dtype_configs": [_dtypes_from(each) for each in data["dtype_configs"]]}
    if "observation_type" in data:
        data["observation_type"] = ObservationType[data["observation_type"]]
    return BackendPatternConfig(**data)


def _dtypes_from(data: dict[str, Any]) -> DTypeConfig:
    data = {**data}
    for name, value in data.items():
        if isinstance(value, dict):
            kind = AccumulatorBounds if name == "accumulator" else DTypeWithConstraints
            data[name] = kind(**value)
    return DTypeConfig(**data)
