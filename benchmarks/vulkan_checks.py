"""Real models on a Vulkan adapter beside the CPU engine: step by step, and end to end."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from octavo.engines.loading import create_engine
from octavo.program.program import Output, Program
from octavo.program.signature import Signature
from octavo.program.steps import Loop, Pool, Product, Step, reads, writes


def differing_steps(
    program: Program, inputs: Sequence[np.ndarray], device: str
) -> tuple[int, list[str]]:
    """How many steps go from integers to integers, and the names of those that differ.

    Each is given the CPU's values, so that a float step before it cannot disturb it.
    """
    writers = Counter(view.buffer for step in program.steps for view in writes(step))
    steps = [
        step
        for step in program.steps
        if _is_integer(step, program) and all(writers[x.buffer] == 1 for x in writes(step))
    ]
    if not steps:
        return 0, []
    touched = (view.buffer for step in steps for view in reads(step) + writes(step))
    names = [name for name in dict.fromkeys(touched) if name in program.temporaries]
    on_cpu = dict(zip(names, create_engine(_giving(program, names)).run(inputs), strict=True))

    results = {f"vulkan.{x.buffer}": (step, x.buffer) for step in steps for x in writes(step)}
    isolated = replace(
        program,
        constants={**program.constants, **on_cpu},
        temporaries={name: program.temporaries[old] for name, (_, old) in results.items()},
        steps=tuple(map(_writing_elsewhere, steps)),
    )
    outputs = create_engine(_giving(isolated, [*results]), device).run(inputs)
    pairs = zip(results.values(), outputs, strict=True)
    return len(steps), [step.name for (step, old), x in pairs if not np.array_equal(x, on_cpu[old])]


def _is_integer(step: Step, program: Program) -> bool:
    """Its float constants, such as scales, do not count."""
    tensors = [x for x in reads(step) + writes(step) if x.buffer not in program.constants]
    is_whole = isinstance(step, Loop | Product | Pool) and not getattr(step, "live", None)
    return is_whole and all(view.dtype != "float32" for view in tensors)


def _writing_elsewhere(step: Loop | Product | Pool) -> Step:
    own = step.stores if isinstance(step, Loop) else [step.store]
    new = [replace(x, view=replace(x.view, buffer=f"vulkan.{x.view.buffer}")) for x in own]
    return (
        replace(step, stores=tuple(new)) if isinstance(step, Loop) else replace(step, store=new[0])
    )


def _giving(program: Program, names: Sequence[str]) -> Program:
    """The program, with these temporaries as its outputs."""
    buffers = ((name, program.temporaries[name]) for name in names)
    signature = Signature.positional([x.name for x in program.interface.inputs], len(names))
    return replace(
        program,
        outputs=tuple(Output(name, buffer.dtype, (buffer.size,)) for name, buffer in buffers),
        interface=replace(program.interface, signature=signature),
    )
