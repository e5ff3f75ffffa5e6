"""The assembly of a model's generated kernels."""

import functools
from collections import defaultdict
from typing import Any

from octavo.engines.cpu.compiler import assembly
from octavo.engines.cpu.engine import CpuEngine
from octavo.engines.cpu.executable import generate
from octavo.engines.cpu.kernel import Workshop
from octavo.engines.cpu.tile_code import tile_ir
from octavo.errors import OctavoError
from octavo.profiling.layers import layer_names
from octavo.profiling.native_calls import engines_of
from octavo.program.plain_text import printable
from octavo.report.profile_text import shown_name


def kernel_assembly(model: Any) -> str:
    """Each distinct kernel and tile function once, under the names of the layers that run it."""
    users, ir_of = defaultdict(list), functools.cache(tile_ir)
    for engine in engines_of(model):
        if not isinstance(engine, CpuEngine):
            raise OctavoError('Only CPU kernels have assembly. Load the model with device="cpu".')
        steps, shop = engine.program.steps, Workshop(engine.isa, engine.program.constants)
        for index, (layer, step) in enumerate(zip(layer_names(steps), steps, strict=True)):
            kernel = generate(step, shop, index)
            tiles = sorted((tile.name, ir_of(tile)) for tile in kernel.tiles)
            for name, ir in [(kernel.name, kernel.ir()), *tiles]:
                users[name, ir, engine.isa].append(printable(shown_name(layer)))
    return "\n".join(
        f"# {name}, for {isa.name}\n"
        + "".join(f"#   {layer}\n" for layer in dict.fromkeys(layers))
        + assembly(ir, isa)
        for (name, ir, isa), layers in users.items()
    )
