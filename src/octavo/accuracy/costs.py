"""A fixed model of the time that a layer takes at each precision.

The unit is one bounded int8 multiply-add. Each factor is that of the instruction set on which the
raise costs most, so no choice depends on the machine that quantizes.
"""

import math
from typing import NamedTuple

from octavo.graph.layers import Layer
from octavo.graph.nodes import aten


class Rung(NamedTuple):
    precision: str
    bounded: bool = False


BOUNDED, INT8, INT16 = Rung("int8", bounded=True), Rung("int8"), Rung("int16")
WEIGHT_ONLY, FLOAT = Rung("weight-int8"), Rung("float")
INT7 = Rung("int7", bounded=True)
LADDER = INT7, BOUNDED, INT8, INT16, WEIGHT_ONLY, FLOAT

_DENSE = dict(zip(LADDER, (0.7, 1.0, 1.9, 2.0, 3.9, 4.0), strict=True))
_SHALLOW = _DENSE | {INT7: 1.5, BOUNDED: 1.5}
_SPARSE = _DENSE | {INT7: 1.0}
_WINOGRAD = _DENSE | {BOUNDED: 0.6, INT8: 0.6}
_WIDE_WINOGRAD = _WINOGRAD | {INT7: 0.3}  # With VNNI it runs directly, so int7 saves the usual 0.3.
_DEPTHWISE = dict(zip(LADDER, (4.0, 4.0, 4.0, 4.5, 5.9, 6.0), strict=True))
_PER_OUTPUT = 24.0
_PER_INPUT = dict(zip(LADDER, (0.0, 0.0, 0.0, 8.0, 16.0, 16.0), strict=True))
ROWS_PER_INPUT = 40.0
"""What scaling by row adds to a convolution, whose input would be quantized as it is written."""

NO_NORM_BOUND = 1024
"""Above the norm of any group of int8 weights, so that only the pair bound is left."""

_FEW_CHANNELS = 32
_MOST_WINOGRAD_PAIRS, _MOST_PAIRS_WITH_VNNI = 256 * 256, 128 * 128
_SPARSE_DENSITY = 0.25


def rung_of(layer: Layer) -> Rung:
    return Rung(layer.precision, layer.choice.dtypes.accumulator is not None)


def layer_time(layer: Layer, rung: Rung) -> float:
    """On the example batch. Looking up a table takes no time to speak of."""
    if not layer.choice.multiply_adds:
        return 0.0
    inputs, outputs = (math.prod(node.meta["shape"]) for node in (layer.input, layer.node))
    products = _factors(layer)[rung] * layer.choice.multiply_adds
    return products + _PER_INPUT[rung] * inputs + _PER_OUTPUT * outputs


def _factors(layer: Layer) -> dict[Rung, float]:
    if layer.node.target is not aten.convolution.default or layer.channel_axis:
        return _DENSE
    outputs, channels, *kernel = layer.weight.shape
    stride, _, dilation, _, _, groups = layer.node.args[3:9]
    if channels == 1 and groups != 1:
        return _DEPTHWISE
    if channels < _FEW_CHANNELS:
        return _SHALLOW
    is_plain = kernel == [3, 3] and {*stride, *dilation, groups} == {1}  # type: ignore[misc]
    suits = outputs >= _FEW_CHANNELS and outputs * channels <= _MOST_WINOGRAD_PAIRS
    is_sparse = layer.node.meta.get("density", 1) < _SPARSE_DENSITY
    if is_plain and suits:
        is_wide = outputs * channels > _MOST_PAIRS_WITH_VNNI and not is_sparse
        return _WIDE_WINOGRAD if is_wide else _WINOGRAD
    if is_sparse:
        return _SPARSE
    return _SHALLOW if layer.bounds and layer.bounds.weight_group_norm == NO_NORM_BOUND else _DENSE
