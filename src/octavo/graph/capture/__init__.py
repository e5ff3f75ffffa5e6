"""From an nn.Module to a torch.fx graph in canonical form, whose input sizes stay free.

In the order that a model passes through them: `calls` reads a batch, `subject` wraps a private
copy of the model, `export` traces it, `decompose` and `canonical` rewrite the trace, `free_sizes`
settles which sizes the graph is right for, and `module` holds the result.
"""

from octavo.graph.capture.errors import NotCapturable
from octavo.graph.capture.module import CapturedGraph
from octavo.graph.capture.pipeline import capture

__all__ = ["CapturedGraph", "NotCapturable", "capture"]
