"""Which box of a grid a program holds, which boxes of the other side it visits, and what is visible in each.

A box lies on one line of each axis, so dilation only spaces its tokens out. Its tile lists them in row-major order.
Visited boxes start where the held one's reach does, not at a multiple of their side.

Each row of the held tile has a range of partners on each axis, and a score is visible if its column is in all three.
Those six comparisons take one addition. For each axis, a word has a field in each half, with a flag bit on top:

    low half    start + (side - 1 - place)    flagged if place < start
    high half   (side - end) + place          flagged if place >= end

where `place` is the column's in the visited box, to which `start` and `end` are clamped. So a score is visible if its
row's word plus its column's has no flag.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from unattn.kernels.triton.arguments import Grid, GridAxis
from unattn.kernels.triton.scores import INF
from unattn.kernels.triton.sequences import clamp

_HIGH_HALF = tl.constexpr(16)
# A thread's scores repeat every 8 columns. So a column's word is kept in two parts, which take far fewer registers.
# One is subtracted: if both were added, the compiler would join them before the loop.
_COLUMN_RUN = tl.constexpr(8)


class Line(NamedTuple):
    """The held box along one axis. Its rows reach [start, end), and all see [clear_start, clear_end)."""

    origin: tl.tensor  # the token at position 0, counting this axis alone
    spacing: tl.tensor  # tokens from one position to the next
    length: tl.tensor
    position: tl.tensor  # of each row, which may lie past the end
    starts: tl.tensor  # of each row's partners
    ends: tl.tensor
    start: tl.tensor
    end: tl.tensor
    clear_start: tl.tensor
    clear_end: tl.tensor
    side: tl.tensor  # of a visited box
    unit: tl.tensor  # the lowest bit of this axis's field in the low half


class Box(NamedTuple):
    outer: Line
    middle: Line
    inner: Line
    lane: tl.tensor  # counts batch rows and, within each, whatever heads the kernel gives a program
    token: tl.tensor  # of each row
    live: tl.tensor  # whether the row is in the grid
    steps: tl.tensor  # 0 for a box past the end of one of the shorter lines
    offset: tl.tensor  # in tokens, of each column from the first
    run_word: tl.tensor  # a column's word is this, which repeats from run to run,
    run_drop: tl.tensor  # less this, which is constant within a run
    flags: tl.tensor


class Visit(NamedTuple):
    """One box of the other side."""

    outer: tl.tensor  # its first position, as are the next two
    middle: tl.tensor
    inner: tl.tensor
    lap: tl.tensor  # how often the whole reach has been looped over


@triton.jit
def count_tokens(grid: Grid) -> tl.tensor:
    return grid.outer.length * grid.middle.length * grid.inner.length


@triton.jit
def open_box(grid: Grid, ROWS: tl.constexpr, COLUMNS: tl.constexpr, HOLDS_KEYS: tl.constexpr) -> Box:
    """This program's box. Neighbouring programs hold neighbouring boxes, so they share their reach in L2."""
    row, one = tl.arange(0, ROWS) >> grid.head_bits, tl.full((), 1, tl.int32)
    inner, rest = _open_line(grid.inner, tl.program_id(0), row, one, one, HOLDS_KEYS)
    row, spacing = row >> grid.inner.held_bits, grid.inner.length
    middle, rest = _open_line(grid.middle, rest, row, spacing, 2 * _flag(inner), HOLDS_KEYS)
    row, spacing = row >> grid.middle.held_bits, spacing * grid.middle.length
    outer, lane = _open_line(grid.outer, rest, row, spacing, 2 * _flag(middle), HOLDS_KEYS)

    token = _token(outer, outer.position) + _token(middle, middle.position) + _token(inner, inner.position)
    live = (outer.position < outer.length) & (middle.position < middle.length) & (inner.position < inner.length)
    steps = _count_steps(outer) * _count_steps(middle) * _count_steps(inner)
    flags = _flag(outer) + _flag(middle) + _flag(inner)
    flags += flags << _HIGH_HALF

    column = tl.arange(0, COLUMNS)
    offset = _weigh_places(grid, column, outer.spacing, middle.spacing, inner.spacing)
    run_word = _column_words(grid, outer, middle, inner, column % _COLUMN_RUN, COLUMNS)
    run = _column_words(grid, outer, middle, inner, column - column % _COLUMN_RUN, COLUMNS)
    run_drop = _column_words(grid, outer, middle, inner, tl.zeros_like(column), COLUMNS) - run
    return Box(outer, middle, inner, lane, token, live, steps, offset, run_word, run_drop, flags)


@triton.jit
def _column_words(
    grid: Grid, outer: Line, middle: Line, inner: Line, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    # Counting the columns backwards turns each place into side - 1 - place.
    mirrored = _weigh_places(grid, COLUMNS - 1 - column, outer.unit, middle.unit, inner.unit)
    return mirrored + (_weigh_places(grid, column, outer.unit, middle.unit, inner.unit) << _HIGH_HALF)


@triton.jit
def _weigh_places(grid: Grid, column: tl.tensor, outer: tl.tensor, middle: tl.tensor, inner: tl.tensor) -> tl.tensor:
    """The sum over the axes of a column's place in its box times that axis's weight."""
    rest = column >> grid.inner.visited_bits
    return (
        (rest >> grid.middle.visited_bits) * outer
        + _low_bits(rest, grid.middle.visited_bits) * middle
        + _low_bits(column, grid.inner.visited_bits) * inner
    )


@triton.jit
def _low_bits(number: tl.tensor, bits: tl.tensor) -> tl.tensor:
    return number & ((1 << bits) - 1)


@triton.jit
def _open_line(
    axis: GridAxis, program: tl.tensor, row: tl.tensor, spacing: tl.tensor, unit: tl.tensor, HOLDS_KEYS: tl.constexpr
) -> tl.tuple:
    """The Line, and what is left of the program's number for the axes outside it."""
    held_side, side = 1 << axis.held_bits, 1 << axis.visited_bits
    boxes = tl.cdiv(tl.cdiv(axis.length, axis.dilation), held_side)
    first, line = program % boxes * held_side, program // boxes % axis.dilation
    length = tl.cdiv(axis.length - line, axis.dilation)
    position = first + _low_bits(row, axis.held_bits)
    starts, ends = _partners(axis, position, length, HOLDS_KEYS)
    start, clear_end = _partners(axis, first, length, HOLDS_KEYS)
    clear_start, end = _partners(axis, tl.minimum(first + held_side, length) - 1, length, HOLDS_KEYS)
    end = tl.where(first < length, end, start)
    return Line(
        line * spacing, axis.dilation * spacing, length, position, starts, ends, start, end, clear_start, clear_end,
        side, unit,
    ), program // (boxes * axis.dilation)  # fmt: skip


@triton.jit
def _partners(axis: GridAxis, position: tl.tensor, length: tl.tensor, OF_KEY: tl.constexpr) -> tl.tuple:
    """The range of keys that a query sees, as in `Axis.keys_seen`, or of queries that see a key."""
    if OF_KEY:
        start = tl.where(axis.causal != 0, position, _first_query_past(axis, position - axis.window, length))
        return start, _first_query_past(axis, position, length)
    else:
        start = clamp(position - position % axis.stride - axis.lag, 0, length - axis.window)
        return start, tl.where(axis.causal != 0, position + 1, start + axis.window)


@triton.jit
def _first_query_past(axis: GridAxis, key: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The first query whose window starts after `key`, or the line's end."""
    query = tl.minimum(((key + axis.lag) // axis.stride + 1) * axis.stride, length)
    return tl.where(key < 0, 0, tl.where(key < length - axis.window, query, length))


@triton.jit
def _token(line: Line, position: tl.tensor) -> tl.tensor:
    return line.origin + position * line.spacing


@triton.jit
def _count_steps(line: Line) -> tl.tensor:
    return tl.cdiv(line.end - line.start, line.side)


@triton.jit
def _flag(line: Line) -> tl.tensor:
    return line.unit * line.side


@triton.jit
def first_visit(box: Box) -> Visit:
    return Visit(box.outer.start, box.middle.start, box.inner.start, tl.zeros((), tl.int32))


@triton.jit
def next_visit(box: Box, visit: Visit) -> Visit:
    """Counts like an odometer, since dividing a step's number would stall the loop."""
    inner, carry = _advance(box.inner, visit.inner, True)
    middle, carry = _advance(box.middle, visit.middle, carry)
    outer, carry = _advance(box.outer, visit.outer, carry)
    return Visit(outer, middle, inner, visit.lap + carry.to(tl.int32))


@triton.jit
def _advance(line: Line, first: tl.tensor, moves: tl.tensor) -> tl.tuple:
    moved = tl.where(moves, first + line.side, first)
    return tl.where(moved < line.end, moved, line.start), moved >= line.end


@triton.jit
def visited_tokens(grid: Grid, box: Box, visit: Visit) -> tl.tensor:
    """A column past a line's end is hidden, so any token of the grid will do for it, and loads need no mask."""
    first = _token(box.outer, visit.outer) + _token(box.middle, visit.middle) + _token(box.inner, visit.inner)
    return tl.minimum((first + box.offset).to(tl.uint32), (count_tokens(grid) - 1).to(tl.uint32))


@triton.jit
def hide_outside_windows(scores: tl.tensor, box: Box, visit: Visit) -> tl.tensor:
    is_clear = _is_clear(box.outer, visit.outer) & _is_clear(box.middle, visit.middle)
    if not (is_clear & _is_clear(box.inner, visit.inner)):
        word = _row_words(box.outer, visit.outer) + _row_words(box.middle, visit.middle)
        word += _row_words(box.inner, visit.inner)
        words = word[:, None] + box.run_word[None, :] - box.run_drop[None, :]
        scores = tl.where(words & box.flags == 0, scores, -INF)
    return scores


@triton.jit
def _is_clear(line: Line, first: tl.tensor) -> tl.tensor:
    return (first >= line.clear_start) & (first + line.side <= line.clear_end)


@triton.jit
def _row_words(line: Line, first: tl.tensor) -> tl.tensor:
    """This axis's two fields, for the visited box that begins at `first`."""
    low = clamp(line.starts - first, 0, line.side)
    high = line.side - clamp(line.ends - first, 0, line.side)
    return (low + (high << _HIGH_HALF)) * line.unit
