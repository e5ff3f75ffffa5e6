"""The built-in back ends."""

from dataclasses import replace

from octavo.config.backend import (
    AccumulatorBounds,
    BackendConfig,
    BackendPatternConfig,
    DTypeConfig,
    DTypeWithConstraints,
    ObservationType,
)
from octavo.config.operators import CONVOLUTIONS, nearest
from octavo.errors import OctavoError
from octavo.tensor.dtypes import qint8, qint16, quint8

# Each product of two norms is at most 32767. The engine tests static activations as it runs.
_DYNAMIC_BOUNDS = AccumulatorBounds(pair_sum=128, weight_group_norm=159, activation_group_norm=205)
_STATIC_BOUNDS = AccumulatorBounds(pair_sum=128, weight_group_norm=127)

_WEIGHTS = (qint8, quint8)
_WEIGHT_ONLY = [DTypeConfig(weight_dtype=weight) for weight in _WEIGHTS]
_STATIC = [
    DTypeConfig(input_dtype=activation, weight_dtype=weight)
    for weight in _WEIGHTS
    for activation in (quint8, qint8, qint16)
]
_DYNAMIC = [replace(each, is_dynamic=True) for each in _STATIC if each.input_dtype is not quint8]
_SEVEN_BITS = DTypeWithConstraints(dtype=qint8, quant_min_lower_bound=-63, quant_max_upper_bound=63)
_INT7 = DTypeConfig(
    input_dtype=_SEVEN_BITS,
    weight_dtype=replace(_SEVEN_BITS, zero_point_exact_match=0),
    is_dynamic=True,
    accumulator=_STATIC_BOUNDS,
)
# A static range is so wide that few activations need their eighth bit, so they may keep it.
_STATIC_INT7 = replace(_INT7, input_dtype=quint8, is_dynamic=False)
_READS_BYTES = [DTypeConfig(input_dtype=quint8), DTypeConfig(input_dtype=qint8)]

_AVERAGES = [f"{kind}avg_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3)]
# These pick or move values, so they commute with quantizing.
_MOVES = [
    *(f"{op}{rank}d" for op in ("max_pool", "upsample_nearest") for rank in (1, 2, 3)),
    *("cat", "pad", "permute", "pixel_shuffle", "pixel_unshuffle", "reshape"),
]


def _bounded(dtypes: DTypeConfig, bounds: AccumulatorBounds) -> DTypeConfig:
    symmetric = DTypeWithConstraints(dtype=qint8, zero_point_exact_match=0)
    return replace(dtypes, weight_dtype=symmetric, accumulator=bounds)


def _engine_backend(name: str, *, bounded: bool) -> BackendConfig:
    """Outputs are float: the engines fuse the next reader's quantize into the op that writes."""
    static, dynamic = _STATIC + _WEIGHT_ONLY, _DYNAMIC
    if bounded:
        static = [_bounded(each, _STATIC_BOUNDS) for each in static[:2]] + static + [_STATIC_INT7]
        dynamic = [_bounded(dynamic[0], _DYNAMIC_BOUNDS), *dynamic, _INT7]
    norms, relus = [(), ("batch_norm",)], [(), ("relu",), ("relu6",)]
    adds = [(), ("add",)]
    tails = [(*norm, *add, *relu) for norm in norms for add in adds for relu in relus]
    dtypes: dict[tuple[str, ...], list[DTypeConfig]] = {
        **{("linear", *norm, *relu): dynamic + static for norm in norms for relu in relus},
        **{(conv, *tail): static for conv in CONVOLUTIONS for tail in tails},
        ("embedding",): [DTypeConfig(), *_WEIGHT_ONLY],
        **{("add", *relu): _READS_BYTES for relu in relus},
        **{(op,): _READS_BYTES for op in _AVERAGES},
    }
    share = ObservationType.OUTPUT_SHARE_OBSERVER_WITH_INPUT
    configs = [BackendPatternConfig(pattern=ops, dtype_configs=dtypes[ops]) for ops in dtypes]
    configs += [
        BackendPatternConfig(pattern=op, dtype_configs=_READS_BYTES, observation_type=share)
        for op in _MOVES
    ]
    return BackendConfig(name=name, configs=configs)


BUILT_IN = {
    "cpu": _engine_backend("cpu", bounded=True),
    "unbounded": _engine_backend("unbounded", bounded=False),
}


def get_backend_config(backend: str | BackendConfig = "cpu") -> BackendConfig:
    """What the `backend=` argument means."""
    if isinstance(backend, BackendConfig):
        return backend
    if not isinstance(backend, str):
        raise OctavoError(
            f"backend is a {type(backend).__module__}.{type(backend).__name__}, but must be a "
            "name or Octavo's BackendConfig. Convert torch.ao's with octavo.from_torch_ao."
        )
    if backend not in BUILT_IN:
        raise OctavoError(f"No back end is named {backend!r}.{nearest(backend, BUILT_IN)}")
    return BUILT_IN[backend]
