"""The kinds of call on which some backend beats the first in its architecture's order, as measured."""

import bisect
import csv
import functools
from pathlib import Path
from typing import NamedTuple

from unattn.architectures import HOPPER
from unattn.backends import Backend
from unattn.device import Device
from unattn.problem import Problem
from unattn.rounding import rounded_length

HOPPER_RULES = Path(__file__).with_name("hopper_rules.csv")  # written by benchmarks/rules.py
HEAD_DIMS = (64, 96, 128, 160, 192, 256)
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
    used = problem.features
    if not used <= _MEASURED_FEATURES or problem.dtype.itemsize != 2 or problem.is_empty:
        return None
    is_decoding, has_small_cache, is_squarish, length_band, has_few_rows = size_of(problem)
    if is_decoding and not used & {"packed", "window"}:
        mask, length, is_small = "decoding", "any", has_small_cache
    elif is_squarish:
        masks = ("packed", "window", "causal")[length_band == len(LENGTHS) :]  # sequences that long run as if dense
        mask = next((name for name in masks if name in used), "none")
        length, is_small = _name_band(length_band, LENGTHS), has_few_rows
    else:
        return None
    # Head dims up to 192/128 are as much work as 160, and run as fast.
    width = 160 if problem.dim_v <= 128 < problem.dim <= 192 else max(problem.dim, problem.dim_v)
    dim = _name_band(bisect.bisect_left(HEAD_DIMS, width), HEAD_DIMS)
    return Kind("backward" if backward else "forward", mask, dim, length, "small" if is_small else "large")


def size_of(problem: Problem) -> tuple[bool, bool, bool, int, bool]:
    """All that `kind_of` sees of the lengths."""
    (q_form, q_batch, q_tokens, queries), (kv_form, kv_batch, kv_tokens, keys) = problem.q, problem.kv
    # These change from call to call, and each class of them must get one choice.
    if kv_form != "dense" or keys != queries or q_form != "dense":
        kv_tokens, keys = rounded_length(kv_tokens), rounded_length(keys)
    if q_form != "dense":
        q_tokens, queries = rounded_length(q_tokens), rounded_length(queries)
    return (
        queries <= DECODING_QUERIES < keys,
        kv_batch * kv_tokens * problem.heads_kv < FULL_CACHE,
        keys <= 2 * queries <= 4 * keys,
        bisect.bisect_left(LENGTHS, q_batch * q_tokens // (problem.sequences or 1)),
        q_batch * q_tokens * problem.heads < FULL_ROWS,
    )


def leaders(problem: Problem, device: Device, backward: bool, among: list[Backend]) -> list[Backend]:
    """The kernels to try before the order. Of those that share a name, the first is the one that was measured."""
    kind = kind_of(problem, backward) if device.arch in HOPPER else None
    names = _hopper_rules().get(kind, []) if kind else []
    return [kernel for name in names for kernel in [x for x in among if x.name == name][:1]]


def _name_band(band: int, bounds: tuple[int, ...]) -> str:
    return f"to {bounds[band]}" if band < len(bounds) else f"over {bounds[-1]}"


@functools.cache
def _hopper_rules() -> dict[Kind, list[str]]:
    _, *rows = csv.reader(HOPPER_RULES.read_text().splitlines(), skipinitialspace=True)
    return {Kind(*kind): names.split() for *kind, names, _ in rows}
