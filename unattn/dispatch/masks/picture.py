"""One head's mask, as shaded characters and as an image."""

import importlib.util
import io
import math
import operator
import os
import shutil
import sys
from typing import Any

from torch import Tensor

from unattn.dispatch.masks.survey import Size, power_of_two, share_visible
from unattn.dispatch.masks.visibility import Visibility
from unattn.rounding import ceil_div

_SHADES, _ASCII_SHADES = "·░▒▓█", ".:+*#"  # from none visible to all
_FEWEST_CELLS = 16  # along a side, however small the terminal
_IMAGE_CELLS = 512
_FAINTEST = 0.2  # of a cell that has any visible pair, so that it never looks empty


class MaskPicture:
    """Which keys each query sees. `print` it, `save` it as an image, or show it in a notebook."""

    def __init__(self, visibility: Visibility, sequence: int, head: int) -> None:
        problem = visibility.problem
        self._sequence = _read_index("sequence", sequence, problem.sequences)
        self._head = _read_index("head", head, problem.heads)
        if not visibility.is_readable:
            raise ValueError("a mask cannot be drawn from meta or fake tensors, or during CUDA graph capture")
        if not all(visibility.extent):
            raise ValueError("a mask needs a query and a key, got {} and {}".format(*visibility.extent))
        self._visibility = visibility

    def __repr__(self) -> str:
        terminal, margin = shutil.get_terminal_size(), len(str(self._visibility.extent[0] - 1))
        # A character is about twice as tall as it is wide, so a cell takes two.
        cell, shares = self._survey(terminal.lines - 4, (terminal.columns - margin - 1) // 2)
        shades = _SHADES if (getattr(sys.stdout, "encoding", None) or "utf").lower()[:3] == "utf" else _ASCII_SHADES
        lines = [
            f"{number * cell[0]:{margin}} " + "".join(2 * shades[_level(share)] for share in row)
            for number, row in enumerate(shares.tolist())
        ]
        legend = (
            f"a cell is {cell[0]} x {cell[1]}, with {shades[0]} none, {shades[1:4]} some or {shades[4]} all visible"
        )
        return "\n".join([self._title(), *lines, legend])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an image, in the format of the path's suffix, such as .png, .svg or .pdf. Needs matplotlib."""
        if not importlib.util.find_spec("matplotlib"):
            raise ImportError("saving a mask needs matplotlib; install it with `pip install matplotlib`")
        self._figure().savefig(path)

    def _repr_png_(self) -> bytes | None:
        """Given None, a notebook shows the text."""
        if not importlib.util.find_spec("matplotlib"):
            return None
        self._figure().savefig(image := io.BytesIO(), format="png")
        return image.getvalue()

    def _figure(self) -> Any:
        from matplotlib.figure import Figure

        (queries, keys), (cell, shares) = self._visibility.extent, self._survey(_IMAGE_CELLS, _IMAGE_CELLS)
        figure = Figure(figsize=(7, 7), layout="constrained")
        axes = figure.subplots()
        edges = 0, shares.shape[1] * cell[1], shares.shape[0] * cell[0], 0
        darkness = (shares > 0) * _FAINTEST + shares * (1 - _FAINTEST)
        axes.imshow(darkness.tolist(), "Greys", vmin=0, vmax=1, extent=edges, aspect="auto", interpolation="nearest")
        axes.set_title(self._title(), pad=12)
        axes.set(xlabel="key (dark is visible)", ylabel="query", xlim=(0, keys), ylim=(queries, 0))
        axes.locator_params(integer=True)
        axes.ticklabel_format(style="plain")
        axes.spines[:].set_position(("outward", 4))  # or the frame would cover the first keys
        return figure

    def _survey(self, most_rows: int, most_columns: int) -> tuple[Size, Tensor]:
        queries, keys = self._visibility.extent
        height = power_of_two(ceil_div(queries, max(most_rows, _FEWEST_CELLS)))
        width = power_of_two(ceil_div(keys, max(most_columns, _FEWEST_CELLS)))
        cell = (max(height, width),) * 2 if queries == keys else (height, width)
        return cell, share_visible(self._visibility, self._sequence, self._head, cell)

    def _title(self) -> str:
        queries, keys = self._visibility.extent
        return f"sequence {self._sequence}, head {self._head}: {queries} queries down, {keys} keys across"


def _level(share: float) -> int:
    return 4 if share == 1 else math.ceil(share * 3)


def _read_index(name: str, index: Any, count: int) -> int:
    try:
        index = operator.index(index)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {index!r}") from None
    if not -count <= index < count:
        raise ValueError(f"{name} must be one of the call's {count}, counted from 0; got {index}")
    return index % count
