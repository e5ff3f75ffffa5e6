"""Other spellings of the ops that torch.onnx, or ONNX Runtime after it, computes wrongly.

Each is traced in place of its op. It sees dtypes and sizes, and calls the op where that is right.
"""

from torch.fx import GraphModule

from octavo.interop.onnx.mends import (  # noqa: F401  Importing them fills the table.
    arithmetic,
    attention,
    indexing,
    recurrent,
    reductions,
    wide_activations,
    wide_floats,
    windows,
)
from octavo.interop.onnx.mends.table import MENDS, WITH_NODE


def mend_ops(module: GraphModule) -> None:
    for node in module.graph.nodes:
        if node.target in MENDS:
            if node.target in WITH_NODE:
                node.kwargs = {**node.kwargs, **WITH_NODE[node.target](node)}
            node.target = MENDS[node.target]
