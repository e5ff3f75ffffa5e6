"""Fits a Program to shaders that have no float64, or refuses it."""

from dataclasses import replace

from octavo.errors import OctavoError
from octavo.program.expr import Expr, rewrite
from octavo.program.program import Program, input_buffer
from octavo.program.steps import (
    Step,
    expressions,
    reads,
    stores,
    with_values,
    writes,
)


def without_float64(program: Program) -> Program:
    """A float64 input that is only ever cast to float32 is taken as float32."""
    interface = program.interface
    own = zip(interface.inputs, interface.signature.input_dtypes, strict=False)
    doubles = {input_buffer(i) for i, (x, dtype) in enumerate(own) if x.dtype == dtype == "float64"}
    if doubles:
        inputs = tuple(
            replace(x, dtype="float32") if input_buffer(i) in doubles else x
            for i, x in enumerate(interface.inputs)
        )
        steps = tuple(_reading_float32(step, doubles) for step in program.steps)
        program = replace(program, interface=replace(interface, inputs=inputs), steps=steps)
    for step in program.steps:
        dtypes = {view.dtype for view in reads(step) + writes(step)}
        if "float64" in dtypes | {node.dtype for node in expressions(step)}:
            raise OctavoError(
                f"{step.name or 'The model'} computes in float64, which the Vulkan engine cannot. "
                'Load it with device="cpu", or quantize a model that needs only float32.'
            )
    return program


def _reading_float32(step: Step, buffers: set[str]) -> Step:
    def narrowed(node: Expr) -> Expr:
        if (node.op, node.dtype) == ("cast", "float32"):
            (source,) = node.args
            if source.view is not None and source.view.buffer in buffers:
                return replace(source, dtype="float32", view=replace(source.view, dtype="float32"))
        return node

    values = rewrite([store.value for store in stores(step)], narrowed)
    return with_values(step, values)
