"""The outcome of a race, and its table."""

import statistics
from dataclasses import dataclass

from rich import box
from rich.table import Column, Table

BROKEN_BELOW_DB = 10.0


@dataclass
class Result:
    runtime: str
    milliseconds: float | None = None
    ratio: float | None = None
    """Its speed over that of the fastest peer that is not broken."""
    sqnr_db: float | None = None
    metric: float | None = None

    @property
    def is_broken(self) -> bool:
        return self.sqnr_db is not None and not self.sqnr_db >= BROKEN_BELOW_DB


@dataclass
class Race:
    model: str
    inputs: str
    metric_name: str
    results: list[Result]
    fastest_peer: str | None = None
    share_of_peak: float | None = None
    """Octavo's rate of the model's multiply-adds, skipped ones included, over its int8 peak."""

    def rank(self) -> None:
        timed = [result for result in self.results if result.milliseconds]
        peers = [result for result in timed if result.runtime != "octavo" and not result.is_broken]
        if not peers:
            return
        fastest = min(peers, key=lambda result: result.milliseconds)
        self.fastest_peer = fastest.runtime
        for result in timed:
            result.ratio = fastest.milliseconds / result.milliseconds

    def table(self) -> Table:
        numbers = ("ms", "ratio", "SQNR dB", self.metric_name)
        table = Table(
            "runtime",
            *(Column(heading, justify="right") for heading in numbers),
            "",
            title=f"{self.model}: {self.inputs}",
            title_justify="left",
            caption=None
            if self.share_of_peak is None
            else f"Octavo ran at {self.share_of_peak:.0%} of the int8 peak.",
            box=box.SIMPLE_HEAD,
        )
        for result in self.results:
            remark = "fastest peer" if result.runtime == self.fastest_peer else ""
            table.add_row(
                result.runtime,
                _number(result.milliseconds, 2),
                _number(result.ratio, 2),
                _number(result.sqnr_db, 1),
                _number(result.metric, 2),
                "broken" if result.is_broken else remark,
            )
        return table


def summary(races: list[Race]) -> str:
    ratios = [
        result.ratio
        for race in races
        for result in race.results
        if result.runtime == "octavo" and result.ratio
    ]
    if len(ratios) < 2:
        return ""
    mean = statistics.geometric_mean(ratios)
    return f"Octavo against the fastest peer: geometric mean {mean:.2f}, lowest {min(ratios):.2f}"


def _number(value: float | None, digits: int) -> str:
    return "" if value is None else f"{value:.{digits}f}"
