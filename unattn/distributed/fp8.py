"""Computed float8 over shards: all ranks agree on each scale, and the quantised tensors travel as bytes."""

import functools

import torch
from torch import Tensor

from unattn.dispatch.plan import Plan
from unattn.distributed.heads import float8_as_bytes
from unattn.distributed.link import Link
from unattn.distributed.moves import Packing
from unattn.distributed.passes import RingPasses
from unattn.distributed.sharding import Sharding, rows_in_shards
from unattn.fp8.call import quantise_output
from unattn.fp8.module import Fp8
from unattn.fp8.quantise import E4M3, dequantise, largest, quantise, token_amax
from unattn.fp8.step import Quantised, choose_gradient_descale
from unattn.problem import FLOAT8, Inputs, Problem


class ShardedFp8:
    """One call's scales. Making it is a collective, and moves a delayed history."""

    def __init__(self, fp8: Fp8, link: Link, shards: Inputs, shardings: tuple[Sharding, Sharding]) -> None:
        self._fp8, self._recipe, self._link = fp8, fp8._recipe(), link
        self._qkv = shards.query, shards.key, shards.value
        self._descales = None
        if not self._recipe.by_block:
            queries, keys = (rows_in_shards(sharding, range(link.rank, link.rank + 1)) for sharding in shardings)
            amaxes = [
                x.new_zeros((), dtype=torch.float32) if x.dtype in FLOAT8 else largest(real.take(token_amax(x), 1))
                for x, real in zip(self._qkv, (queries, keys, keys), strict=True)
            ]
            self._descales = fp8._choose_descales(link.maximum(torch.stack(amaxes)))

    def packings(self) -> list[Packing | None]:
        """For query, key and value. What arrives is rounded already, so rounding it again changes nothing."""
        if self._descales is None:
            return [None] * 3
        return [
            None
            if x.dtype in FLOAT8
            else Packing(functools.partial(_pack, descale), functools.partial(_unpack, descale, x.dtype))
            for x, descale in zip(self._qkv, self._descales, strict=True)
        ]

    def around(self, problem: Problem, passes: RingPasses) -> Plan:
        """`problem` is the rank's, in the dtypes that the caller gave."""
        # The step lives until backward, so it must not keep the shards alive through `self`.
        link, history, recipe = self._link, self._fp8._gradient_history(), self._recipe

        def gradient_descale(_: Inputs, grad_out: Tensor) -> Tensor:
            amax = link.maximum(largest(token_amax(grad_out))[None])
            return choose_gradient_descale(amax, history, recipe)

        return _QuantisedBytes(problem, recipe, Plan(passes, passes), self._descales, gradient_descale).as_plan()

    def finish(self, out: Tensor) -> tuple[Tensor, Tensor | None]:
        """If the output is wanted in float8, its bytes and their descale."""
        if not self._fp8._rounds_output:
            return out, None
        stored, descale = quantise_output(out, self._link.maximum)
        return stored.view(torch.uint8), descale


class _QuantisedBytes(Quantised):
    def _convert(self, inputs: Inputs) -> Inputs:
        return float8_as_bytes(super()._convert(inputs))


def _pack(descale: Tensor, tensor: Tensor) -> Tensor:
    return quantise(tensor, descale, E4M3).view(torch.uint8)


def _unpack(descale: Tensor, dtype: torch.dtype, stored: Tensor) -> Tensor:
    return dequantise(stored.view(E4M3), descale, dtype)
