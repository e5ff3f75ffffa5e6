"""`octavo devices`"""

import os

from octavo.cli.terminal import show
from octavo.engines.cpu.code_cache import cache_folder
from octavo.engines.cpu.host import caches, cpu_name
from octavo.engines.cpu.isa import ISAS, available_isas, choose_isa
from octavo.engines.cpu.limits import measure_limits
from octavo.engines.cpu.pool import choose_threads
from octavo.engines.vulkan.adapters import list_adapters
from octavo.errors import OctavoError
from octavo.report.tables import Table, figure


def devices() -> None:
    """Show the CPU, what will be used, its measured limits, and the Vulkan adapters."""
    isa, threads, (private, shared, known) = choose_isa(), choose_threads(None), caches()
    available = available_isas()
    lacking = ", ".join(name for name in ISAS if name not in available)
    facts = [
        ("CPU", cpu_name()),
        ("Caches", f"L2 {private >> 10} KiB a core, last level {shared >> 10} KiB"),
        ("Instruction sets", ", ".join(available) + f" (not {lacking})" * bool(lacking)),
    ]
    if not known:
        facts[1] = "Caches", f"not reported, so taken as {facts[1][1]}"
    choices = [
        ("Device", 'cpu ("reference" is the slow engine that defines the bits)'),
        ("Instruction set", f"{isa.name} ({_origin('OCTAVO_ISA', 'the fastest')})"),
        ("Threads", f"{threads} ({_origin('OCTAVO_THREADS', 'one for each usable core')})"),
        ("Kernel cache", str(cache_folder())),
    ]
    rows = []
    for count in sorted({1, threads}):
        peaks, levels = measure_limits(isa, count)
        rates = {f"{name} GOPS": gops for name, gops in peaks.items()}
        rates |= {f"{level.name} GB/s": level.gigabytes_per_second for level in levels}
        rows.append({"threads": str(count)} | {name: figure(x) for name, x in rates.items()})
    show(
        Table(("Detected", ""), facts, ("Detected", "")),
        "",
        _adapters(),
        "",
        Table(("Will be used", ""), choices, ("Will be used", "")),
        "",
        Table([*rows[0]], [[row.get(name, "") for name in rows[0]] for row in rows]),
    )


def _adapters() -> Table | str:
    try:
        found = list_adapters()
    except OctavoError as error:
        return str(error)
    headings = "device", "Vulkan adapter", "kind", "driver"
    return Table(headings, [(x.device, x.name, x.kind, x.driver) for x in found], headings)


def _origin(variable: str, otherwise: str) -> str:
    return f"set by {variable}" if os.environ.get(variable, "").strip() else otherwise
