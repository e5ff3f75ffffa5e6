"""Where the time of one call goes, as plain data. Times are in seconds."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from octavo.engines.cpu.limits import Level
from octavo.report import profile_files, profile_page, profile_text
from octavo.report.decisions import Report
from octavo.report.tables import counted, duration
from octavo.writing import write_file

if TYPE_CHECKING:
    from rich.console import RenderableType

    from octavo.report.comparison import Comparison


@dataclass(frozen=True)
class Machine:
    """The limits that `threads` threads reach with `isa`, the CPU's best instruction set.

    For a Vulkan adapter, `cpu` is its name and `threads` is 0.
    """

    cpu: str
    isa: str
    threads: int
    peak_gops: dict[str, float]
    levels: tuple[Level, ...]


@dataclass(frozen=True)
class StepProfile:
    """One kernel's run. A step that multiplies matrices has `m`, `n` and `k`.

    `compute_seconds` and `memory_seconds` are the least times that the machine's peak and its
    bandwidth allow. `saving` says how the kernel avoids some of the `operations`.
    """

    layer: str
    kind: str
    kernel: str
    kernel_note: str
    saving: str
    precision: str
    m: int | None
    n: int | None
    k: int | None
    operations: int
    bytes_moved: int
    weight_bytes: int
    seconds: float
    phases: dict[str, float]
    slow_tile_share: float
    packing_seconds: float
    float_seconds: float | None
    compute_seconds: float
    memory_seconds: float

    @property
    def limit_seconds(self) -> float:
        return max(self.compute_seconds, self.memory_seconds)

    @property
    def bound(self) -> str:
        return "compute" if self.compute_seconds > self.memory_seconds else "memory"


@dataclass(frozen=True)
class LayerProfile:
    """All the steps of the module `name`, joined with what the report says of it.

    `m`, `n`, `k`, `kernel` and `bound` are those of the step with the most work. `limit_share` is
    the least time that the machine allows, over `seconds`.
    """

    name: str
    op: str
    precision: str
    reason: str
    sqnr_db: float | None
    m: int | None
    n: int | None
    k: int | None
    seconds: float
    operations: int
    gops: float
    bytes_moved: int
    kernel: str
    kernel_note: str
    saving: str
    slow_tile_share: float
    phases: dict[str, float]
    packing_seconds: float
    float_seconds: float | None
    bound: str
    limit_share: float
    advice: str


@dataclass(frozen=True, repr=False)
class Profile:
    """`seconds` is the median of whole calls from Python, with no timers in them.

    `layers` are in the order in which they first run, and `steps` in the order of the call.
    """

    model: str
    inputs: str
    seconds: float
    layers: tuple[LayerProfile, ...]
    steps: tuple[StepProfile, ...]
    machine: Machine
    report: Report
    notes: tuple[str, ...] = ()
    accumulated_sqnr_db: dict[str, float] = field(default_factory=dict)

    @property
    def layer_seconds(self) -> float:
        return sum(layer.seconds for layer in self.layers)

    @property
    def limit_share(self) -> float:
        return sum(step.limit_seconds for step in self.steps) / self.seconds

    @property
    def phases(self) -> dict[str, float]:
        return total_phases(self.steps)

    def with_errors(self, comparison: "Comparison") -> "Profile":
        """A copy with the errors that `octavo.compare` measured, the accumulated ones too."""
        own = _worst((x.name, x.sqnr_db) for x in comparison.layers)
        accumulated = _worst((x.name, x.accumulated_sqnr_db) for x in comparison.layers)
        compared = {(x.name, x.op) for x in comparison.layers}
        rows = tuple(
            replace(x, sqnr_db=own.get(x.name) if (x.name, x.op) in compared else None)
            for x in self.report.layers
        )
        return replace(
            self,
            layers=tuple(replace(x, sqnr_db=own.get(x.name)) for x in self.layers),
            report=replace(self.report, layers=rows, sqnr_db=comparison.sqnr_db),
            accumulated_sqnr_db=accumulated,
        )

    def to_json(self) -> str:
        return profile_files.as_json(self)

    def to_csv(self) -> str:
        return profile_files.as_csv(self)

    def to_trace(self) -> str:
        """For Perfetto or chrome://tracing."""
        return profile_files.as_trace(self)

    def to_html(self) -> str:
        return profile_page.as_page(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the view that the name's ending asks for: .html, .csv, .json or .trace.json."""
        text = getattr(self, f"to_{profile_files.view_for(path)}")()
        write_file(path, text.encode(), profile_files.PROFILE_FILE)

    def __str__(self) -> str:
        return "\n".join(map(str, profile_text.parts(self)))

    def __repr__(self) -> str:
        return f"Profile({duration(self.seconds)}, {counted(len(self.layers), 'layer')})"

    def __rich__(self) -> "RenderableType":
        from rich.console import Group
        from rich.text import Text

        return Group(*(Text(x) if isinstance(x, str) else x for x in profile_text.parts(self)))

    def _repr_html_(self) -> str:
        return profile_page.as_frame(self)


def _worst(errors: Iterable[tuple[str, float | None]]) -> dict[str, float]:
    worst: dict[str, float] = {}
    for name, decibels in errors:
        if decibels is not None:
            worst[name] = min(decibels, worst.get(name, decibels))
    return worst


def total_phases(steps: Iterable[StepProfile]) -> dict[str, float]:
    totals = dict.fromkeys(profile_text.PHASES, 0.0)
    for step in steps:
        for phase, seconds in step.phases.items():
            totals[phase] = totals.get(phase, 0.0) + seconds
    return totals
