"""Small calls with fixed inputs, on which a backend is compared with float64."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from unattn.problem import FLOAT8, Axis, Inputs, Mask, Problem, Side, lse_dtype


class Operands(NamedTuple):
    """The dtypes and head dims of a call, which decide what code a kernel runs."""

    dtype: torch.dtype
    key_dtype: torch.dtype
    value_dtype: torch.dtype
    dim: int
    dim_v: int

    def __str__(self) -> str:
        dtypes = "/".join(str(dtype).removeprefix("torch.") for dtype in dict.fromkeys(self[:3]))
        return f"{dtypes} x {self.dim}" + ("" if self.dim == self.dim_v else f"/{self.dim_v}")


class Sample(NamedTuple):
    name: str
    problem: Problem


PLAIN_SAMPLES = 2  # how many of the first samples always run; each may cost a compilation
_HEADS = 4
_PACKED_LENGTHS = (131, 5, 70)
_TAIL = 3
_GRID = (Axis(10, 4, 2, 1, False), Axis(15, 5, 1, 2, True))
_CACHE_LENGTHS = (300, 47)


def samples_for(device: torch.device, operands: Operands) -> list[Sample]:
    """The plainest come first. Most lengths span more than one tile and end inside another."""
    dtype, key_dtype, value_dtype, dim, dim_v = operands
    dense = Problem(
        device, dtype, key_dtype, value_dtype, 2, _dense(77), _dense(256), _HEADS, _HEADS, dim, dim_v, dim**-0.5,
        bottom_right=True, plain_float8=dtype in FLOAT8,
    )  # fmt: skip
    square = dense._replace(q=_dense(150), kv=_dense(150), equal_lengths=True)
    packed = Side("packed", 1, sum(_PACKED_LENGTHS) + _TAIL, max(_PACKED_LENGTHS))
    decode = dense._replace(q=_dense(1), heads_kv=1, needs_lse=False)
    problems = {
        "dense": dense,
        "causal GQA": square._replace(right=0, heads_kv=2),
        "packed causal": square._replace(sequences=len(_PACKED_LENGTHS), q=packed, kv=packed, right=0),
        "one packed query": decode._replace(sequences=1, q=Side("packed", 1, 1, 1), kv=Side("packed", 1, 512, 512)),
        "window": dense._replace(left=40, right=0),
        "bool mask": dense._replace(mask=Mask(torch.bool, (2, 1, 77, 256))),
        "float mask": dense._replace(mask=Mask(lse_dtype(dtype) if dtype in FLOAT8 else dtype, (1, _HEADS, 77, 256))),
        "softcap": dense._replace(softcap=1.0),
        "ALiBi": dense._replace(right=0, alibi=True),
        "neighborhood": square._replace(neighborhood=_GRID),
        "decode": decode._replace(kv=Side("padded", 2, 320, max(_CACHE_LENGTHS))),
        "paged decode": decode._replace(kv=Side("paged", 4, 256, max(_CACHE_LENGTHS))),
    }
    return list(itertools.starmap(Sample, problems.items()))


def make_inputs(problem: Problem) -> tuple[Inputs, Tensor]:
    """A sample's inputs and the gradient of its output, on the CPU. Neither uses torch's global RNG."""
    generator = torch.Generator("cpu").manual_seed(0)

    def draw(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)

    q, kv = problem.q, problem.kv
    inputs = Inputs(
        draw(problem.dtype, q.batch, q.tokens, problem.heads, problem.dim),
        draw(problem.key_dtype, kv.batch, kv.tokens, problem.heads_kv, problem.dim),
        draw(problem.value_dtype, kv.batch, kv.tokens, problem.heads_kv, problem.dim_v),
    )
    if problem.mask is not None:
        noise = draw(torch.float32, *problem.mask.shape)
        noise[:, :, 3] = -math.inf  # a query that sees no key
        inputs = inputs._replace(mask=noise > 0 if problem.mask.dtype == torch.bool else noise.to(problem.mask.dtype))
    if problem.alibi:
        inputs = inputs._replace(alibi=draw(torch.float32, problem.sequences, problem.heads).abs() / 16)
    if q.form == "packed":
        lengths = [_PACKED_LENGTHS] * 2 if problem.equal_lengths else [[q.tokens], [kv.tokens]]
        q_offsets, kv_offsets = (_int32(0, *itertools.accumulate(each)) for each in lengths)
        inputs = inputs._replace(q_offsets=q_offsets, kv_offsets=kv_offsets)
    if kv.form in ("padded", "paged"):
        inputs = inputs._replace(kv_lens=_int32(*_CACHE_LENGTHS))
    if kv.form == "paged":
        inputs = inputs._replace(page_table=_int32(*reversed(range(kv.batch))).view(problem.sequences, -1))
    return inputs, draw(problem.out_dtype, q.batch, q.tokens, problem.heads, problem.dim_v)


def _dense(tokens: int) -> Side:
    return Side("dense", 2, tokens, tokens)


def _int32(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")
