"""The shapes that are measured, and random tensors for each."""

import dataclasses
import fnmatch
import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

DEFAULT_FILE = Path(__file__).with_name("workloads.json")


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

    @property
    def band(self) -> tuple[int, int]:
        left, right = self.window or (-1, -1)
        return left, 0 if self.causal else right

    @property
    def longest(self) -> tuple[int, int]:
        return max(self.lens_q or [self.seq_q]), max(self.lens_kv or self.key_lens or [self.seq_kv])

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


def load_workloads(patterns: Sequence[str] = ("*",), file: Path = DEFAULT_FILE) -> list[Workload]:
    """The workloads whose name or group matches one of the shell-style `patterns`."""
    workloads = [Workload(**entry) for entry in json.loads(Path(file).read_text())]
    chosen = {}
    for pattern in patterns:
        matches = {each.name: each for each in workloads if fnmatch.filter([each.name, each.group], pattern)}
        if not matches:
            raise ValueError(f"{pattern!r} matches none of {[each.name for each in workloads]}")
        chosen.update(matches)
    return list(chosen.values())


def make_case(workload: Workload, device: torch.device | str = "cuda", dtype: torch.dtype = torch.bfloat16) -> Case:
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device, generator=generator)

    def integers(values: Sequence[int] | None) -> Tensor | None:
        return torch.tensor(values, dtype=torch.int32, device=device) if values else None

    w = workload
    offsets_q, offsets_kv = (integers(lens and _offsets(lens)) for lens in (w.lens_q, w.lens_kv))
    return Case(
        workload,
        normal(w.batch, w.seq_q, w.heads, w.dim).requires_grad_(),
        normal(w.batch, w.seq_kv, w.heads_kv, w.dim).requires_grad_(),
        normal(w.batch, w.seq_kv, w.heads_kv, w.dim_v).requires_grad_(),
        normal(w.batch, w.seq_q, w.heads, w.dim_v),
        offsets_q,
        offsets_q if w.lens_q == w.lens_kv else offsets_kv,
        integers(w.key_lens),
        normal(1, w.heads, w.seq_q, w.seq_kv) if w.bias else None,
        normal(w.heads).float() if w.sinks else None,
    )


def _offsets(lens: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(lens)]
