"""The normal form of a call, which dispatch and every backend speak."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from unattn.arguments.scalars import UNBOUNDED as UNBOUNDED
from unattn.arguments.table import ALL_FEATURES, FIELDS
from unattn.mods.mods import Mods

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)

Form = Literal["dense", "padded", "packed", "gapped", "paged"]

# The features of the first release, each with the words that a refusal uses for it. A plug-in may claim them all with
# `features = FEATURES`, so this never grows: a later feature must be claimed by its name.
FEATURES = {
    name: ALL_FEATURES[name].words
    for name in (
        *("causal", "window", "top_left", "bottom_right", "padded", "packed", "gapped", "paged", "neighborhood"),
        *("gqa", "dim_v", "nonpositive_scale", "softcap", "alibi", "mask", "mask_grad", "sinks", "dropout", "fp8"),
        *("max_logit", "lse_grad", "deterministic"),
    )
}


class Side(NamedTuple):
    """How the queries, or the keys and values, are split into sequences.

    form    where sequence b starts               its length
    dense   row b of the batch                    tokens
    padded  row b of the batch                    lens[b]
    packed  token offsets[b] of the only row      offsets[b + 1] - offsets[b]
    gapped  token offsets[b] of the only row      lens[b]
    paged   page page_table[b, 0]                 lens[b]
    """

    form: Form
    batch: int  # the tensor's first axis: the pages, if paged
    tokens: int  # its second axis: the page size, if paged
    longest: int  # an upper bound on the lengths

    @property
    def is_packed(self) -> bool:
        return self.form in ("packed", "gapped")


class Mask(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]  # [sequences, heads, at least q.longest, at least kv.longest], each of which may be 1


class KeyIndices(NamedTuple):
    """The last two axes of `key_indices`."""

    heads: int  # heads_kv, or 1 if they all share a list
    size: int  # the entries in a query's list


class Axis(NamedTuple):
    """One axis of a neighborhood's grid, with 1 <= stride <= window and window * dilation <= length.

    Indices that are equal modulo `dilation` form a line, and a query sees only its own. A position counts along a line.
    """

    length: int
    window: int
    stride: int
    dilation: int
    causal: bool

    @property
    def lag(self) -> int:
        """How far a window starts before the first query of its stride, away from the borders."""
        return self.window - self.stride if self.causal else self.window // 2 - self.stride // 2

    def keys_seen(self, position: int, line_length: int) -> range:
        """The positions that the query at `position` sees. Neither end falls as `position` rises."""
        start = min(max(position - position % self.stride - self.lag, 0), line_length - self.window)
        return range(start, position + 1 if self.causal else start + self.window)


class Problem(NamedTuple):
    """Everything about a call but the contents and strides of its tensors. Hashable: it keys the plan cache.

    Plug-ins receive it, so a new field goes last, with a default. In Inputs, one goes just before `captures`.
    """

    device: torch.device
    dtype: torch.dtype  # the query's
    key_dtype: torch.dtype
    value_dtype: torch.dtype
    sequences: int
    q: Side
    kv: Side
    heads: int
    heads_kv: int
    dim: int
    dim_v: int
    scale: float
    # Key j is visible to query i if -left <= d <= right, where d = j - i, less len_kv - len_q if bottom_right.
    # is_causal is right == 0. A bound that hides no key is UNBOUNDED.
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    bottom_right: bool = False
    equal_lengths: bool = False  # each sequence has as many keys as queries, so the two alignments agree
    softcap: float = 0.0
    dropout_p: float = 0.0
    mask: Mask | None = None
    alibi: bool = False
    sinks: bool = False
    max_logit: bool = False
    needs_lse: bool = True  # if not, forward may return None for it
    backward: bool = False  # a backward pass may follow
    lse_grad: bool = False  # ... and may bring a gradient for the LSE
    mask_grad: bool = False  # ... and must give one for the mask
    deterministic: bool = False
    may_sync: bool = True  # if not, a backend must never wait for the GPU, so it cannot read lengths on the host
    kwargs: tuple[tuple[str, Any], ...] = ()  # backend_kwargs
    # The grid that both dense sides flatten in row-major order: up to 3 axes, each longer than 1. It comes with no
    # band, mask or other change to the scores, and never describes plain attention.
    neighborhood: tuple[Axis, ...] = ()
    plain_float8: bool = False  # query, key and value are given in float8, with no descale
    mods: Mods | None = None  # score_mod, mask_mod and block_mask
    batch_invariant: bool = False  # the bits of a query's results must not depend on any size, form or other query
    shared_prefix: int | None = None  # so many keys are in the same pages for every sequence; a backend may ignore it
    key_indices: KeyIndices | None = None  # each query lists the keys that it may see
    sm_margin: int = 0  # multiprocessors that a persistent kernel should leave to a transfer that is in flight

    @property
    def out_dtype(self) -> torch.dtype:
        return out_dtype(self.dtype)

    @property
    def lse_dtype(self) -> torch.dtype:
        return lse_dtype(self.dtype)

    @property
    def is_empty(self) -> bool:
        """Whether there is no query or no key at all."""
        return 0 in (self.sequences, self.q.longest, self.kv.longest, self.kv.batch, *(self.key_indices or ()))

    @property
    def is_causal(self) -> bool:
        """Whether the band is the causal mask alone."""
        return (self.left, self.right) == (UNBOUNDED, 0)

    @property
    def may_have_unseen_pages(self) -> bool:
        """Whether a page of a sequence may lie outside the band of all its queries."""
        return self.kv.form == "paged" and (self.left if self.bottom_right else self.right) != UNBOUNDED

    @property
    def shares_bias(self) -> bool:
        """Whether each head has one full mask for all sequences, so that a kernel should take a head at a time."""
        return self.mask is not None and self.mask.shape[0] == 1 and min(self.mask.shape[1:3]) > 1

    @property
    def features(self) -> frozenset[str]:
        """The names of the features that this call uses."""
        return _features_of(self)

    def __str__(self) -> str:
        shape = (
            f"{self.sequences} x {self.q.longest} queries over {self.kv.longest} keys, "
            f"{self.heads}/{self.heads_kv} heads of {self.dim}/{self.dim_v}"
        )
        kind = f"{str(self.dtype).removeprefix('torch.')} on {self.device}"
        return ", ".join([shape, kind, *sorted(self.features), *(["with gradients"] if self.backward else [])])


@functools.lru_cache(maxsize=256)
def _features_of(problem: Problem) -> frozenset[str]:
    return frozenset(name for name, feature in ALL_FEATURES.items() if feature.is_used(problem))


class Inputs(NamedTuple):
    """A call's tensors, all on one device. Lengths, pages and indices are contiguous; the rest have any strides."""

    query: Tensor  # [q.batch, q.tokens, heads, dim]
    key: Tensor  # [kv.batch, kv.tokens, heads_kv, dim]
    value: Tensor  # [kv.batch, kv.tokens, heads_kv, dim_v]
    mask: Tensor | None = None  # bool, or any float dtype
    sinks: Tensor | None = None  # [heads], in the LSE's dtype
    alibi: Tensor | None = None  # [sequences, heads], in the LSE's dtype
    q_offsets: Tensor | None = None  # int32 [sequences + 1]; the first may be above 0
    q_lens: Tensor | None = None  # int32 [sequences]
    kv_offsets: Tensor | None = None
    kv_lens: Tensor | None = None
    page_table: Tensor | None = None  # int32 [sequences, pages per sequence]
    q_descale: Tensor | None = None  # float32 [sequences, heads_kv]
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    seed: Tensor | None = None  # int64 [1], given with dropout
    # int32 [q.batch, q.tokens, heads_kv or 1, size]: positions in the sequence. An entry outside it is unused.
    key_indices: Tensor | None = None
    captures: Any = None  # a tuple of the tensors that `mods` index, with any dtypes


def map_tensors(function: Callable[[Tensor], Tensor], inputs: Inputs) -> Inputs:
    captures = inputs.captures and tuple(map(function, inputs.captures))
    return Inputs._make([function(x) if isinstance(x, Tensor) else x for x in inputs[:-1]] + [captures])


# Where Inputs has the tensors that can get a gradient, in the order of Gradients.
DIFFERENTIABLE = tuple(index for index, name in enumerate(Inputs._fields) if FIELDS[name].is_differentiable)


class Outputs(NamedTuple):
    out: Tensor  # [q.batch, q.tokens, heads, dim_v]
    lse: Tensor  # [q.batch, heads, q.tokens]
    max_logit: Tensor | None = None  # float32 [heads]
    rng_state: Tensor | None = None  # int64 [2], from a backend whose dropout does not follow Inputs.seed


class Gradients(NamedTuple):
    """Each has the shape and dtype of its input."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    sinks: Tensor | None = None
    captures: Any = None  # a list, with None for those that get none; the rest may be in a wider float


FIXED_GRADIENTS = len(Gradients._fields) - 1


class Tangents(NamedTuple):
    """Each has the shape of its input, or is None for zero."""

    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    mask: Tensor | None
    sinks: Tensor | None
    captures: Sequence[Tensor | None]


def out_dtype(query_dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if query_dtype in FLOAT8 else query_dtype


def lse_dtype(query_dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if query_dtype == torch.float64 else torch.float32
