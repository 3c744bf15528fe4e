"""Measurements, as lines and tables."""

import dataclasses
import statistics
from collections.abc import Sequence

from unattn.bench.contenders import PEERS


@dataclasses.dataclass
class Measurement:
    microseconds: float | None = None
    peak_mib: float | None = None
    error: float | None = None  # relative to float32
    backend: str | None = None  # the ones that unattn chose
    skipped: str | None = None  # why it does not take the workload
    failed: str | None = None  # what it raised, or how it was wrong

    def describe(self, name: str) -> str:
        if self.microseconds is None:
            return f"{name} FAILED ({self.failed[:300]})" if self.failed else f"{name} skipped ({self.skipped})"
        memory = "" if self.peak_mib is None else f" {self.peak_mib:.0f} MiB"
        error = "" if self.error is None else f" error {self.error:.1e}"
        return f"{name}{f'[{self.backend}]' if self.backend else ''} {self.microseconds:.0f} us{memory}{error}"


@dataclasses.dataclass
class Row:
    workload: str
    which: str  # "fwd" or "train"
    measurements: dict[str, Measurement]

    def speed(self, contender: str) -> float | None:
        """The best peer's time over the contender's: above 1 is faster."""
        peers = [each.microseconds for name, each in self.measurements.items() if name in PEERS and each.microseconds]
        own = self.measurements[contender].microseconds
        return min(peers) / own if peers and own else None

    def __str__(self) -> str:
        parts = [each.describe(name) for name, each in self.measurements.items()]
        return f"{self.workload} {self.which}: {', '.join(parts)}"


def format_table(rows: Sequence[Row], contenders: Sequence[str]) -> str:
    """One pass's times, then unattn's speed over the best peer's. The last line has geometric means of speed."""
    ours = [name for name in contenders if name not in PEERS]
    lines = [[f"{rows[0].which}, us", *contenders, *(f"x {name}" for name in ours)]]
    for row in rows:
        times = [_number(row.measurements[name].microseconds, 0) for name in contenders]
        lines.append([row.workload, *times, *(_number(row.speed(name), 2) for name in ours)])
    speeds = [[speed for row in rows if (speed := row.speed(name))] for name in contenders]
    lines.append(["mean speed", *(f"{statistics.geometric_mean(each):.3f}" if each else "-" for each in speeds)])
    widths = [max(len(line[column]) for line in lines if column < len(line)) for column in range(len(lines[0]))]
    return "\n".join(" ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines)


def _number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"
