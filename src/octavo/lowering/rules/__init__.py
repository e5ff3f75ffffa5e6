"""One rule for each op of the graph, by family. Importing a family registers its rules."""

from octavo.lowering.rules import (
    attention,
    creation,
    indexing,
    layout,
    norms,
    pointwise,
    pooling,
    products,
    quantized,
    recurrent,
    reductions,
    resizing,
    scattering,
    sizes,
    sorting,
)

__all__ = [
    "attention",
    "creation",
    "indexing",
    "layout",
    "norms",
    "pointwise",
    "pooling",
    "products",
    "quantized",
    "recurrent",
    "reductions",
    "resizing",
    "scattering",
    "sizes",
    "sorting",
]
