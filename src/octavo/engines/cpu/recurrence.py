"""The kernel of a Recurrence. Sequences are independent, so a task takes up to six through time."""

from collections.abc import Callable

from octavo.engines.cpu.kernel import Kernel, Phase, Split, Workshop, round_up
from octavo.engines.cpu.rows import Row, emit_row, strips
from octavo.engines.cpu.strips import Matrix, Strip, copy_row, view_strip
from octavo.engines.cpu.tile_code import ROWS
from octavo.engines.cpu.tiles import Tile
from octavo.program.dims import Dim
from octavo.program.steps import Recurrence, expressions


def recurrence_kernel(step: Recurrence, shop: Workshop, index: int) -> Kernel:
    k = Kernel("recurrence", shop, index)
    weight, (length, batch, _) = shop.constants[step.weight], step.stores[0].view.shape
    columns, width = weight.shape
    gates, tile = columns // width, Tile.covering(k.isa, "floats", columns)
    panels = k.data((step.weight, "recurrent"), lambda: tile.pack(weight))
    # Each row of scratch holds one sequence's gates, and then its states.
    padded = round_up(columns, tile.columns)
    pitch = 4 * (padded + width * len(step.stores))
    memory = k.scratch(ROWS * pitch)

    def slot(number: int) -> int:
        return 4 * (number * width + (padded - columns) * (number >= gates))

    first = k.task * k.span
    rows = k.minimum(k.span, k.size(batch) - first)
    with k.loop(0, rows) as row:
        for number, view in enumerate(step.initial, gates):
            target = Strip(memory + row * pitch + slot(number), "float32")
            copy_row(k, view_strip(k, view, [first + row], 1), target, width)
    with k.loop(0, k.size(length)) as count:
        hidden, weights = (
            Matrix(memory + slot(gates), pitch),
            Matrix(panels, 4 * width * tile.columns),
        )
        tile.multiply(k, (rows, 4 * width, columns), hidden, weights, Matrix(memory, pitch))
        k.charge(Phase.GEMM)
        with k.loop(0, rows) as row:
            point = [k.size(length) - 1 - count if step.backwards else count, first + row]
            line = memory + row * pitch
            sources = strips(k, [store.value for store in step.stores], point, 2)
            for node in expressions(step):
                if node.op == "total":
                    sources[node] = Strip(line + slot(int(node.number)), "float32")
            targets = [view_strip(k, store.view, point, 2) for store in step.stores]
            targets += [Strip(line + slot(gates + i), "float32") for i in range(len(step.stores))]
            emit_row(k, [store.value for store in step.stores] * 2, 2, Row(width, sources, targets))
        k.charge(Phase.EPILOGUE)

    def schedule(size: Callable[[Dim], int], threads: int) -> Split:
        span = min(ROWS, -(-size(batch) // threads))
        return Split(-(-size(batch) // span), span)

    k.schedule = schedule
    return k
