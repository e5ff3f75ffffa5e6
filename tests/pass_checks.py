"""Running the passes on small models, and reading the graphs that they give."""

import functools
import operator

import torch

import octavo
from octavo.graph import ops


@functools.cache
def _captured(model, shape):
    return octavo.capture(model, torch.randn(shape))


def calibrated(model, *shape, qconfig=None, backend="cpu"):
    """An observed graph that has seen a few seeded batches, and the first of them.

    A model is captured once, so change its weights before the first call.
    """
    batches = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0))
    observed = octavo.insert_observers(_captured(model.eval(), shape), qconfig, backend)
    for batch in batches:
        observed(batch)
    return observed, batches[0]


def reference_of(model, *shape, **options):
    return octavo.insert_quant_dequant(calibrated(model, *shape, **options)[0])


def calls(graph, name):
    """The nodes whose op is named `name`, but for products of sizes."""
    nodes = (
        x for x in graph.graph.nodes if x.op == "call_function" and x.target is not operator.mul
    )
    return [node for node in nodes if node.target.__name__.partition(".")[0] == name]


def is_dequantized(node):
    return node.target in ops.DEQUANTIZE


def layers_of(graph):
    return {layer.name: layer for layer in octavo.build_report(graph).layers}


def precisions(graph):
    return [layer.precision for layer in octavo.build_report(graph).layers]


def sqnr_db(expected, actual):
    return 10 * (expected.square().sum() / (expected - actual).square().sum()).log10().item()


def backend_of(patterns, shared=(), **dtypes):
    """A back end whose patterns read and write quint8, unless `dtypes` says otherwise."""
    bytes_only = {"input_dtype": "quint8", "output_dtype": "quint8", "weight_dtype": "qint8"}
    offers = [octavo.DTypeConfig(**bytes_only | dtypes)]
    share = octavo.ObservationType.OUTPUT_SHARE_OBSERVER_WITH_INPUT
    configs = [octavo.BackendPatternConfig(pattern=each, dtype_configs=offers) for each in patterns]
    configs += [
        octavo.BackendPatternConfig(pattern=each, dtype_configs=offers, observation_type=share)
        for each in shared
    ]
    return octavo.BackendConfig(name="npu", configs=configs)


def int8_weights(**settings):
    return octavo.MinMaxObserver(**{"dtype": octavo.qint8, "symmetric": True} | settings)


def static(**settings):
    return octavo.QConfig(activation=octavo.MinMaxObserver(**settings), weight=int8_weights())
