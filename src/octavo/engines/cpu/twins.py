"""Finds steps that differ only in their buffers, as a model's layers do, and so share a kernel."""

from collections.abc import Hashable

from octavo.program.expr import Expr
from octavo.program.steps import Step, Store, expressions
from octavo.program.tallies import Tally
from octavo.program.views import View


def pattern(step: Step) -> tuple[Hashable, list[str]]:
    """The step with numbers for its buffers, and the buffers in the order of those numbers."""
    buffers: dict[str, int] = {}
    numbers: dict[Expr, int] = {}

    def plain(value: object) -> Hashable:
        if isinstance(value, View):
            buffer = value.buffer
            number = None if buffer is None else buffers.setdefault(buffer, len(buffers))
            return number, value.dtype, value.shape, value.strides, value.offset
        if isinstance(value, Store):
            return plain(value.view), numbers[value.value], plain(value.tally)
        if isinstance(value, Tally):
            return plain(tuple(vars(value).values()))
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        return repr(value) if isinstance(value, float) else value  # 0.0 equals -0.0.

    parts: list[Hashable] = [step.kind]
    for node in expressions(step):
        numbers[node] = len(numbers)
        operands = [numbers[arg] for arg in node.args]
        parts.append(
            (node.op, node.dtype, repr(node.number), node.view and plain(node.view), *operands)
        )
    parts += [plain(value) for field, value in vars(step).items() if field != "name"]
    return tuple(parts), list(buffers)
