"""Host time of each form of call, beside that of SDPA's dense call with its four transposes."""

import argparse
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import unattn
from unattn.compat import flash_attn, flash_attn_interface

_BURST = 100  # too few calls to fill the GPU's queue, which would make the host wait
_HEADS, _DIM = 8, 64
Call = Callable[[], object]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.host", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help=f"bursts of {_BURST} calls; the fastest counts")
    parser.add_argument("--backends", nargs="+", help="default: auto, and every usable one but math")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    backends = arguments.backends or ["auto", *(x for x in unattn.supported_backends(device) if x != "math")]
    forms = _Forms(device, arguments.rounds * _BURST + 2)
    calls = {("dense", "SDPA"): forms.sdpa(), ("forward and backward", "SDPA"): forms.training(_sdpa)}
    for backend in backends:
        for form, call in forms.calls(functools.partial(unattn.attention, backend=backend), backend):
            try:
                call(), call()
            except unattn.UnsupportedError:
                continue
            calls[form, backend] = call
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(arguments.rounds):
        for name, call in calls.items():
            best[name] = min(best[name], _microseconds_per_call(call, device))
    if "auto" in backends:
        with unattn.patch():
            call = functools.partial(F.scaled_dot_product_attention, *forms.heads_first, is_causal=True)
            best["dense, patched SDPA", "auto"] = min(
                _microseconds_per_call(call, device) for _ in range(arguments.rounds + 1)
            )
    columns = ["SDPA", *backends]
    print(f"{'Host time on ' + device + ', us':28}", *(f"{name:>8}" for name in columns))
    for form in dict.fromkeys(form for form, _ in best):
        print(f"{form:28}", *(f"{best[form, name]:8.1f}" if (form, name) in best else " " * 8 for name in columns))


class _Forms:
    def __init__(self, device: str, most_calls: int) -> None:
        self._device, self._most_calls = device, most_calls
        self._dtype = torch.bfloat16 if device == "cuda" else torch.float32
        self._tokens = 256 if device == "cuda" else 4  # a CPU's arithmetic counts as host time
        self._qkv = [self._normal(1, self._tokens) for _ in range(3)]
        self.heads_first = [x.transpose(1, 2) for x in self._qkv]

    def sdpa(self) -> Call:
        return functools.partial(_sdpa, *self._qkv, is_causal=True)

    def training(self, attend: Callable[..., Tensor]) -> Call:
        qkv, grad_out = [x.clone().requires_grad_() for x in self._qkv], self._normal(1, self._tokens)
        return lambda: torch.autograd.grad(attend(*qkv, is_causal=True), qkv, grad_out)

    def calls(self, attend: Callable[..., Any], backend: str) -> Iterator[tuple[str, Call]]:
        tokens, bind = self._tokens, functools.partial
        causal = bind(attend, *self._qkv, is_causal=True)
        yield "dense", causal
        yield "bhsd, with the LSE", bind(attend, *self.heads_first, layout="bhsd", return_lse=True)
        yield "window in a list", bind(causal, window_size=[tokens // 4, 0])
        yield "lengths in a list", bind(causal, seqlens_Q=[tokens // 4, 3 * tokens // 4])
        yield "ALiBi", bind(causal, alibi_slopes=torch.rand(_HEADS, device=self._device))
        yield "packed", bind(causal, cumulative_seqlen_Q=self._integers(0, tokens // 4, tokens), max_seqlen_Q=tokens)

        query, cache = self._normal(4, 1), [self._normal(4 * tokens, 16) for _ in range(2)]
        table = self._integers(*range(4 * tokens)).view(4, tokens)
        paged = bind(attend, page_table=table, seqlens_KV=self._integers(*[tokens] * 4), max_seqlen_KV=16 * tokens)
        yield "paged", bind(paged, query, *cache)
        many = {"page_table": table.repeat(16, 1), "seqlens_KV": self._integers(*[tokens] * 64)}
        yield "paged, 64 sequences", bind(paged, self._normal(64, 1), *cache, **many)  # the device balances these
        stored = [x.to(torch.float8_e4m3fn) for x in (query, *cache)]
        descale = torch.ones(4, _HEADS, device=self._device)
        yield "paged float8, descale", bind(paged, *stored, descale=(descale, descale, descale))
        yield "float8 cache, descale", bind(paged, query, *stored[1:], descale=(None, 0.5, descale))
        row, ids = [self._normal(1, 4 * tokens) for _ in range(3)], self._integers(*range(4 * tokens))[None] // tokens
        yield (
            "a new mask_mod each call",
            lambda: attend(*row, mask_mod=lambda b, h, q, kv: (q >= kv) & (ids[b, q] == ids[b, kv])),
        )
        if backend == "auto":  # a stand-in names no backend
            yield from self._stand_ins(query, cache, paged.keywords)
        yield "forward and backward", self.training(attend)
        if backend in ("auto", "hopper", "triton") and self._device == "cuda":  # some others plan for each length
            yield from self._new_lengths(
                attend, first=1024 + self._most_calls * ["auto", "hopper", "triton"].index(backend)
            )

    def _stand_ins(self, query: Tensor, cache: list[Tensor], paged: dict[str, Any]) -> Iterator[tuple[str, Call]]:
        """The calls of the rows "dense", "packed" and "paged"."""
        tokens, bind = self._tokens, functools.partial
        offsets, packed = self._integers(0, tokens // 4, tokens), [x[0] for x in self._qkv]
        pages = {"cache_seqlens": paged["seqlens_KV"], "page_table": paged["page_table"]}
        yield "dense, flash_attn", bind(flash_attn.flash_attn_func, *self._qkv, causal=True)
        yield "dense, FA3's interface", bind(flash_attn_interface.flash_attn_func, *self._qkv, causal=True)
        yield (
            "packed, flash_attn",
            bind(flash_attn.flash_attn_varlen_func, *packed, offsets, offsets, tokens, tokens, causal=True),
        )
        yield "paged, FA3's interface", bind(flash_attn_interface.flash_attn_with_kvcache, query, *cache, **pages)

    def _new_lengths(self, attend: Callable[..., Any], first: int) -> Iterator[tuple[str, Call]]:
        """No length comes twice. Their tensors are sliced beforehand."""
        lengths = range(first, first + self._most_calls)
        row, query, offsets = self._normal(1, lengths[-1]), self._normal(1, 1), self._integers(0, 100, 300, 500)
        rows, caches = (iter([row[:, :length] for length in lengths]) for _ in range(2))
        bounds = itertools.cycle(range(200, 256))

        def packed() -> object:
            tokens = next(rows)
            return attend(tokens, tokens, tokens, True, cumulative_seqlen_Q=offsets, max_seqlen_Q=next(bounds))

        def decode() -> object:
            cache = next(caches)
            return attend(query, cache, cache)

        yield "packed, a new total", packed
        yield "decoding, a longer cache", decode

    def _normal(self, batch: int, tokens: int) -> Tensor:
        return torch.randn(batch, tokens, _HEADS, _DIM, dtype=self._dtype, device=self._device)

    def _integers(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> Tensor:
    heads_first = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return F.scaled_dot_product_attention(*heads_first, is_causal=is_causal).transpose(1, 2)


def _microseconds_per_call(call: Call, device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_BURST):
        call()
    return 1e6 * (time.perf_counter() - start) / _BURST


if __name__ == "__main__":
    main()
