"""A contender's speed over the best peer's, as bars."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from unattn.bench.report import Row

_PASSES = {"fwd": ("forward", "#2b6cb0"), "train": ("forward and backward", "#dd8a2b")}


def draw_chart(rows: Sequence[Row], contender: str, machine: str, path: Path) -> None:
    """Its format follows the path's suffix."""
    names = list(dict.fromkeys(row.workload for row in rows))
    figure = Figure(figsize=(max(6, 2 + 0.4 * len(names)), 4), layout="constrained")
    axes = figure.subplots()
    for offset, (which, (label, colour)) in zip((-0.2, 0.2), _PASSES.items(), strict=True):
        speeds = {names.index(row.workload): x for row in rows if row.which == which and (x := row.speed(contender))}
        if speeds:
            axes.bar([place + offset for place in speeds], list(speeds.values()), 0.4, label=label, color=colour)
    axes.axhline(1, color="black", linewidth=1, label="the best peer")
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set(ylabel="speed over the best peer", title=f"{contender} on {machine}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", ncols=3)
    axes.margins(x=0.01, y=0.12)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
