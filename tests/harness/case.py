"""A call to `attention`, described without tensors."""

import dataclasses

import torch


@dataclasses.dataclass(frozen=True)
class Case:
    q_lens: tuple[int, ...] = (5, 5)
    kv_lens: tuple[int, ...] | None = None  # None is self-attention, which passes Q's lengths alone
    # "dense", "padded", "packed" (offsets), "counted" (packed, by lengths), "gapped"; for KV also "paged"
    q_form: str = "dense"
    kv_form: str = "dense"
    lengths_as: str = "list"  # or "cpu", "device" (int64), "bounded" (int32 on the device, with max_seqlen)
    slack: int = 5  # tokens of padding, gap or tail
    page_size: int = 16
    shared_prefix: int | None = None
    heads: int = 4
    heads_kv: int | None = None
    dim: int = 64
    dim_v: int | None = None
    latent: bool = False  # the value is the first `dim_v` columns of the key's memory
    dtype: torch.dtype = torch.float32
    layout: str = "bshd"
    strides: str = "contiguous"  # one of call.STRIDES, for every input
    grad_strides: str = "contiguous"
    data: str = "normal"  # or "zero_query", "very_negative", "very_large", or a kind in benchmarks/accuracy.py

    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    align: str = "bottom_right"
    scale: float | None = None
    softcap: float | None = None
    alibi: str | None = None  # "h" or "bh"
    mask: str | None = None  # "bool", "true" (bool, hiding nothing), "float" (the query's dtype) or "float32"
    mask_axes: str = "bhqk"  # those that do not broadcast
    mask_blocks: int = 0  # if not 0, blocks of this size are wholly visible or hidden, or else random
    score_mod: str | None = None  # names from functions.py
    mask_mod: str | None = None
    block_size: tuple[int, int] | None = None  # of a random block_mask
    key_indices: int | None = None  # the entries in each query's list, some of them unused
    indices_by_head: bool = False  # a list for each KV head
    sinks: bool = False
    dropout: float = 0.0
    fp8: str | None = None  # "kv" or "qkv"
    fp8_dtype: torch.dtype = torch.float8_e4m3fn
    descale: str | None = None  # "scalar" or "heads"

    grad: bool = True  # ignored where the call is for inference only
    lse: bool = True
    lse_grad: bool = False
    mask_grad: bool = False
    capture_grad: bool = False
    max_logit: bool = False
    deterministic: bool = False
    batch_invariant: bool = False
    seed: int = 0

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def has_gradients(self):
        return self.grad and not self.fp8 and self.kv_form != "paged"

    @property
    def out_dtype(self):
        return torch.bfloat16 if self.fp8 == "qkv" else self.dtype

    @property
    def variant(self):
        """What decides which kernel is compiled. Cases are sorted by it, so that workers seldom compile the same."""
        options = (self.softcap, self.alibi, self.dropout, self.kv_form == "paged", self.batch_invariant)
        functions = (self.score_mod, self.mask_mod, self.block_size, self.capture_grad, self.key_indices is None)
        return str((self.dtype, self.dim, self.dim_v, self.fp8, self.mask, *map(bool, options), *functions))

    def __str__(self):
        """Python that rebuilds the case."""
        changed = [field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default]
        return f"Case({', '.join(f'{name}={getattr(self, name)!r}'.replace(' ', '') for name in changed)})"
