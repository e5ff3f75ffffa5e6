"""Nodes that make a run fail. They go into torch.onnx's result, after its optimizer."""

from typing import Any

FLOAT, _INT64 = 1, 7  # In ONNX.


class Assertion:
    """Collects nodes under a name, which is all that a runtime's error will tell the user."""

    def __init__(self, name: str) -> None:
        from onnx_ir.tape import Tape

        self._name, self._tape = name, Tape()

    @property
    def nodes(self) -> Any:
        return self._tape.nodes

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Any:
        result: Any = self._tape.op(kind, inputs, attributes)
        result.name = result.producer().name = f"{self._name}_{len(self.nodes)}"
        return result

    def zero_if_all(self, holds: Any) -> Any:
        """A float 0 for the graph to use, by way of a Reshape that is otherwise impossible.

        OpenVINO drops this Reshape. An op that fails there would be worse: on one thread, version
        2026.5 hides the error and returns the outputs of the call before.
        """
        op = self.op
        failures = op("ReduceSum", self.as_integer(op("Not", holds)), keepdims=0)
        shape = op("Add", failures, op("Constant", value_ints=[1]))
        return op("ReduceSum", op("Reshape", op("Constant", value_floats=[0.0]), shape), keepdims=0)

    def require(self, graph: Any, holds: Any) -> None:
        """Add the nodes to `graph`, whose first output then depends on them."""
        zero, output = self.zero_if_all(holds), graph.outputs[0]
        kind = "Or" if output.dtype.name == "BOOL" else "Sub"
        twin = self.op(kind, output, self.op("Cast", zero, to=int(output.dtype)))
        twin.type, twin.shape = output.type, output.shape
        twin.name, output.name = output.name, twin.name
        graph.extend(self.nodes)
        graph.outputs[0] = twin

    def as_integer(self, x: Any) -> Any:
        return self.op("Cast", x, to=_INT64)
