"""The shapes that are measured, and random tensors for each."""

import dataclasses
import fnmatch
import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unattn.bench.pages import Pages, make_pages
from unattn.bench.patterns import KINDS_WITH_TENSORS, Pattern, Shape, find_fault, make_pattern

STANDARD_FILE = Path(__file__).with_name("workloads.json")
_OTHER_FILES = [STANDARD_FILE.with_name(name) for name in ("masks.json", "serving.json", "latent.json", "options.json")]
PASSES = ("fwd", "train")
DTYPES = ("bfloat16", "float16", "float32")


@dataclasses.dataclass(frozen=True)
class Workload:
    """One entry of a workloads file. Causal masks and windows are aligned bottom-right."""

    name: str
    batch: int
    seq_q: int
    seq_kv: int
    heads: int
    heads_kv: int
    dim: int
    dim_v: int
    group: str = ""
    causal: bool = False
    window: Sequence[int] | None = None  # (left, right); -1 is unbounded
    lens_q: Sequence[int] | None = None  # packed sequences, in a batch of 1
    lens_kv: Sequence[int] | None = None
    key_lens: Sequence[int] | None = None  # padded keys
    softcap: float = 0.0
    sinks: bool = False
    bias: bool = False  # [1, heads, seq_q, seq_kv]
    backward: bool = True
    mask: dict[str, Any] | None = None  # a "kind" from patterns.py, and its parameters
    page_size: int = 0  # if not 0, packed keys and values lie in shuffled pages, and there is no backward pass
    shared_prefix: int = 0
    fp8_cache: bool = False
    latent: bool = False  # the value is the first `dim_v` columns of the key
    top_k: int = 0  # if not 0, each query lists so many random keys
    learns_bias: bool = False  # training takes the gradient of `bias` too
    dropout: float = 0.0
    dtype: str | None = None  # in place of the run's

    @property
    def band(self) -> tuple[int, int]:
        left, right = self.window or (-1, -1)
        return left, 0 if self.causal else right

    @property
    def longest(self) -> tuple[int, int]:
        return max(self.lens_q or [self.seq_q]), max(self.lens_kv or self.key_lens or [self.seq_kv])

    def passes_among(self, passes: Sequence[str]) -> list[str]:
        return [which for which in passes if which == "fwd" or self.backward]

    def sequences(self) -> list[tuple[int, slice, slice]]:
        """Each sequence's batch row, query tokens and key tokens."""
        if self.lens_q and self.lens_kv:
            queries, keys = (itertools.pairwise(_offsets(lens)) for lens in (self.lens_q, self.lens_kv))
            return [(0, slice(*q), slice(*kv)) for q, kv in zip(queries, keys, strict=True)]
        key_lens = self.key_lens or [self.seq_kv] * self.batch
        return [(row, slice(0, self.seq_q), slice(0, length)) for row, length in enumerate(key_lens)]


@dataclasses.dataclass(frozen=True)
class Case:
    """A workload's tensors, as [batch, tokens, heads, dim]. Query, key and value require gradients."""

    workload: Workload
    query: Tensor
    key: Tensor
    value: Tensor
    grad_out: Tensor
    offsets_q: Tensor | None
    offsets_kv: Tensor | None  # the same object as offsets_q, if the lengths are the same
    key_lens: Tensor | None
    bias: Tensor | None
    sinks: Tensor | None
    pattern: Pattern
    pages: Pages | None = None  # what the contenders read in place of key and value

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        stored = self.pages or self
        return self.query, stored.key, stored.value

    @property
    def parameter(self) -> Tensor | None:
        """The table or the bias, if it is learned."""
        return self.bias if self.workload.learns_bias else self.pattern.table

    @property
    def learned(self) -> tuple[Tensor, ...]:
        """What training differentiates."""
        operands = (self.query, self.key) if self.workload.latent else (self.query, self.key, self.value)
        return *operands, *([] if self.parameter is None else [self.parameter])


def load_workloads(patterns: Sequence[str] = ("*",), file: Path = STANDARD_FILE) -> list[Workload]:
    """The workloads whose name or group matches one of the shell-style `patterns`.

    A pattern that matches no standard workload is tried on those of the other groups.
    """
    workloads = _read_file(file)
    others = [each for other in _OTHER_FILES if file == STANDARD_FILE for each in _read_file(other)]
    chosen = {}
    for pattern in patterns:
        matches = _matching(workloads, pattern) or _matching(others, pattern)
        if not matches:
            raise ValueError(f"{pattern!r} matches none of {[each.name for each in workloads + others]}")
        chosen.update(matches)
    return list(chosen.values())


def _matching(workloads: Sequence[Workload], pattern: str) -> dict[str, Workload]:
    return {each.name: each for each in workloads if fnmatch.filter([each.name, each.group], pattern)}


def _read_file(file: Path) -> list[Workload]:
    entries = json.loads(file.read_bytes())
    if not (isinstance(entries, list) and entries and all(isinstance(entry, dict) for entry in entries)):
        raise ValueError("expected a JSON list of objects, one for each workload")
    workloads = [read_workload({"name": f"workload-{n}"} | entry) for n, entry in enumerate(entries, 1)]
    if len({each.name for each in workloads}) < len(workloads):
        raise ValueError(f"each workload needs a name of its own, got {[each.name for each in workloads]}")
    return workloads


def read_workload(entry: dict[str, Any]) -> Workload:
    """Fills in what `entry` leaves out. Raises ValueError if it describes no call."""

    def require(is_met: object, expected: str) -> None:
        if not is_met:
            raise ValueError(f"{entry['name']}: {expected}")

    for name, value in entry.items():
        require(name in _FIELDS, f"the fields are {list(_FIELDS)}, got {name!r}")
        require(_FIELDS[name][1](value), f"{name} must be {_FIELDS[name][0]}, got {value!r}")
    is_whole = {"heads", "dim"} <= entry.keys() and {"seq_q", "lens_q"} & entry.keys()
    require(is_whole, "needs heads, dim, and the queries' length or lengths")
    full = {"batch": 1, "heads_kv": entry["heads"], "dim_v": entry["dim"]} | entry
    if "lens_q" in full:
        lens_kv = full.setdefault("lens_kv", full["lens_q"])
        require(len(lens_kv) == len(full["lens_q"]), "lens_q and lens_kv must have as many entries")
        totals = {"batch": 1, "seq_q": sum(full["lens_q"]), "seq_kv": sum(lens_kv)}
        require(totals | full == full | totals, f"packed lengths imply {totals}")
        require(not (full.get("bias") or full.get("key_lens")), "packed lengths exclude bias and key_lens")
        full |= totals
    workload = Workload(**{"seq_kv": full["seq_q"], "backward": "page_size" not in full} | full)
    require(workload.heads % workload.heads_kv == 0, f"heads_kv must divide {workload.heads}, got {workload.heads_kv}")
    require(workload.lens_q or not workload.lens_kv, "lens_kv needs lens_q")
    key_lens = workload.key_lens or [workload.seq_kv] * workload.batch
    require(len(key_lens) == workload.batch and max(key_lens) <= workload.seq_kv, "key_lens must fit batch and seq_kv")
    if workload.page_size:
        require(workload.lens_q and not workload.backward, "page_size needs lens_q, and has no backward pass")
        require(workload.shared_prefix <= min(workload.lens_kv or [0]), "shared_prefix must fit every sequence")
        require(workload.shared_prefix % workload.page_size == 0, "shared_prefix must be a multiple of page_size")
    else:
        require(not (workload.shared_prefix or workload.fp8_cache), "shared_prefix and fp8_cache need page_size")
    if workload.latent:
        require(workload.dim_v <= workload.dim and not workload.mask, "latent needs dim_v up to dim, and no mask")
    if workload.top_k:
        require(workload.top_k <= workload.seq_kv, "top_k must be at most seq_kv")
        require(not (workload.lens_q or workload.key_lens or workload.mask), "top_k excludes lens_q, key_lens and mask")
    require(workload.bias or not workload.learns_bias, "learns_bias needs bias")
    if workload.mask is not None:
        require(not (workload.lens_q or workload.key_lens), "mask excludes lens_q and key_lens")
        require(not workload.bias or workload.mask.get("kind") not in KINDS_WITH_TENSORS, "this mask excludes bias")
        require(workload.seq_q == workload.seq_kv, "mask needs seq_q and seq_kv to be equal")
        fault = find_fault(workload.mask, workload.seq_q)
        require(fault is None, str(fault))
    return workload


def _is_count(value: Any, least: int = 1) -> bool:
    return type(value) is int and value >= least


def _are_counts(values: Any, least: int = 1) -> bool:
    return isinstance(values, list) and bool(values) and all(_is_count(value, least) for value in values)


_FIELDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(("name", "group"), ("a string", lambda x: isinstance(x, str))),
    **dict.fromkeys(("batch", "seq_q", "seq_kv", "heads", "heads_kv", "dim", "dim_v"), ("at least 1", _is_count)),
    **dict.fromkeys(("page_size", "shared_prefix", "top_k"), ("at least 1", _is_count)),
    **dict.fromkeys(("lens_q", "lens_kv", "key_lens"), ("a list of lengths, each at least 1", _are_counts)),
    **dict.fromkeys(
        ("causal", "sinks", "bias", "learns_bias", "backward", "fp8_cache", "latent"),
        ("true or false", lambda x: isinstance(x, bool)),
    ),
    "window": ("two bounds, each at least -1", lambda x: _are_counts(x, -1) and len(x) == 2),
    "softcap": ("a number, at least 0", lambda x: type(x) in (int, float) and 0 <= x < float("inf")),
    "dropout": ("a number, at least 0 and below 1", lambda x: type(x) in (int, float) and 0 <= x < 1),
    "dtype": (f"one of {list(DTYPES)}", lambda x: x in DTYPES),
    "mask": ('an object, such as {"kind": "documents"}', lambda x: isinstance(x, dict)),
}


def make_case(workload: Workload, device: torch.device | str = "cuda", dtype: torch.dtype = torch.bfloat16) -> Case:
    generator = torch.Generator(device).manual_seed(0)
    dtype = getattr(torch, workload.dtype) if workload.dtype else dtype

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device, generator=generator)

    def integers(values: Sequence[int] | None) -> Tensor | None:
        return torch.tensor(values, dtype=torch.int32, device=device) if values else None

    w = workload
    offsets_q, offsets_kv = (integers(lens and _offsets(lens)) for lens in (w.lens_q, w.lens_kv))
    query = normal(w.batch, w.seq_q, w.heads, w.dim).requires_grad_()
    key = normal(w.batch, w.seq_kv, w.heads_kv, w.dim).requires_grad_()
    pattern = make_pattern(w.mask, Shape(w.batch, w.heads, w.seq_q, device)) if w.mask else Pattern()
    case = Case(
        workload,
        query,
        key,
        key[..., : w.dim_v] if w.latent else normal(w.batch, w.seq_kv, w.heads_kv, w.dim_v).requires_grad_(),
        normal(w.batch, w.seq_q, w.heads, w.dim_v),
        offsets_q,
        offsets_q if w.lens_q == w.lens_kv else offsets_kv,
        integers(w.key_lens),
        normal(1, w.heads, w.seq_q, w.seq_kv).requires_grad_(w.learns_bias) if w.bias else None,
        normal(w.heads).float() if w.sinks else None,
        _top_k(w, generator) if w.top_k else pattern,
    )
    if not (w.page_size and w.lens_kv):
        return case
    key, value = case.key.detach()[0], case.value.detach()[0]
    pages = make_pages(key, value, w.lens_kv, w.page_size, w.shared_prefix, w.fp8_cache)
    return dataclasses.replace(case, pages=pages._replace(value=pages.key[..., : w.dim_v]) if w.latent else pages)


def _top_k(w: Workload, generator: torch.Generator) -> Pattern:
    ranks = torch.rand((w.batch, w.seq_q, w.seq_kv), device=generator.device, generator=generator)
    indices = ranks.topk(w.top_k).indices
    is_listed = torch.zeros_like(ranks, dtype=torch.bool).scatter_(2, indices, True)
    return Pattern(lambda b, h, q, kv: is_listed[b, q, kv], {"key_indices": indices.int()[:, :, None]})


def _offsets(lens: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(lens)]
