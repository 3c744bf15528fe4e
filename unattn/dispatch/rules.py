"""The kinds of call on which some backend beats the first in its architecture's order, as measured."""

import csv
import functools
from pathlib import Path
from typing import NamedTuple

from unattn.backends import Backend
from unattn.device import HOPPER, Device
from unattn.problem import Problem

HOPPER_RULES = Path(__file__).with_name("hopper_rules.csv")  # written by benchmarks/rules.py
HEAD_DIMS = (64, 96, 128, 192, 256)
LENGTHS = (64, 128, 512, 2048, 8192)
DECODING_QUERIES = 16
# Below these a call is small, and leaves much of the GPU idle: queries times heads, or for decoding keys times heads.
FULL_ROWS, FULL_CACHE = 2**15, 2**16

_MEASURED_FEATURES = frozenset({"causal", "window", "top_left", "bottom_right", "packed", "gqa", "dim_v"})


class Kind(NamedTuple):
    direction: str  # "forward" or "backward"
    mask: str  # "none", "causal", "window", "packed" or "decoding"
    head_dim: str
    length: str
    size: str  # "small" or "large"


def kind_of(problem: Problem, backward: bool) -> Kind | None:
    """None for the calls that were not measured."""
    q, kv, used = problem.q, problem.kv, problem.features
    if not used <= _MEASURED_FEATURES or problem.dtype.itemsize != 2 or problem.is_empty:
        return None
    if q.longest <= DECODING_QUERIES < kv.longest and not used & {"packed", "window"}:
        mask, length, is_small = "decoding", "any", kv.batch * kv.tokens * problem.heads_kv < FULL_CACHE
    elif kv.longest <= 2 * q.longest <= 4 * kv.longest:
        mean = q.batch * q.tokens // problem.sequences
        masks = ("packed", "window", "causal")[mean > LENGTHS[-1] :]  # sequences that long run as if they were dense
        mask, length = next((name for name in masks if name in used), "none"), _band(mean, LENGTHS)
        is_small = q.batch * q.tokens * problem.heads < FULL_ROWS
    else:
        return None
    dim = _band(max(problem.dim, problem.dim_v), HEAD_DIMS)
    return Kind("backward" if backward else "forward", mask, dim, length, "small" if is_small else "large")


def leaders(problem: Problem, device: Device, backward: bool, among: list[Backend]) -> list[Backend]:
    """The kernels to try before the order. Of those that share a name, the first is the one that was measured."""
    kind = kind_of(problem, backward) if device.arch in HOPPER else None
    names = _hopper_rules().get(kind, []) if kind else []
    return [kernel for name in names for kernel in [x for x in among if x.name == name][:1]]


def _band(size: int, bounds: tuple[int, ...]) -> str:
    return next((f"to {bound}" for bound in bounds if size <= bound), f"over {bounds[-1]}")


@functools.cache
def _hopper_rules() -> dict[Kind, list[str]]:
    _, *rows = csv.reader(HOPPER_RULES.read_text().splitlines(), skipinitialspace=True)
    return {Kind(*kind): names.split() for *kind, names, _ in rows}
