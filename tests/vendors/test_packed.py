"""A packed call equals one call for each sequence: `pytest tests/vendors/test_packed.py --sweep 1000` on a GPU.

Without one, the doubles run a few of the cases at a sixty-fourth of their lengths, which keeps this file working.
"""

import contextlib
import operator
import random
from typing import NamedTuple

import pytest
import torch

import unattn
from tests.harness.targets import DEVICE, ON_GPU
from tests.vendors.machine import pretend

OPTIONS = {
    "natten": {"causal_type": "top_left", "backend_kwargs": {"backend": "cutlass-fmha"}},
    "flash2": {"causal_type": "bottom_right"},
    "flash3": {"causal_type": "bottom_right"},
}


class Shape(NamedTuple):
    q_lens: tuple
    kv_lens: tuple
    heads: int = 4
    heads_kv: int = 4
    dim: int = 128


FIXED = [
    Shape((2669, 2240, 910, 2421, 3323, 34, 3308, 2867, 1401), (2880, 1726, 1847, 1147, 3568, 3116, 661, 1739, 1146)),
    Shape((1024, 8, 17, 2048), (10, 20, 512, 16), heads=1, heads_kv=1),
]


def pytest_generate_tests(metafunc):
    metafunc.parametrize(
        "name", [name for name in OPTIONS if name in (metafunc.config.getoption("backend") or OPTIONS)]
    )
    first, count = (metafunc.config.getoption(name) for name in ("sweep_from", "sweep"))
    metafunc.parametrize("number", [*range(-len(FIXED), 0), *range(first, first + (count if ON_GPU else 2))])


def shape_of(name, number):
    if number < 0:
        return FIXED[number]
    rng = random.Random(number)
    count, heads = rng.randint(1, 11), rng.randint(1, 8)
    q_lens, kv_lens = (tuple(rng.randint(8, 4095) for _ in range(count)) for _ in range(2))
    heads_kv = rng.choice([divisor for divisor in range(1, 9) if heads % divisor == 0])
    return Shape(q_lens, kv_lens, heads, heads_kv, rng.choice((32, 64, 128) if name == "natten" else range(16, 257, 8)))


def tolerances(name, dtype, shape):
    """For out, lse, dq, dk and dv."""
    if name == "flash2":
        return (1e-2, 1e-2, 1e-1, 1e-2, 1e-2) if dtype == torch.float16 else (1e-1, 1e-2, 1e-1, 1e-1, 1e-1)
    summed = 1e-1 if name == "flash3" and shape.heads != shape.heads_kv else 1e-6
    return (1e-6, 1e-6, 1e-2, summed, summed)


@contextlib.contextmanager
def installed(name):
    if ON_GPU:
        if name not in unattn.supported_backends():
            pytest.skip(f"needs the real {name}")
        yield
        return
    with pretend("H100") as machine:
        getattr(machine, name)()
        machine.use_named(name)
        yield


def results(name, query, key, value, grad_out, **options):
    leaves = [x.detach().requires_grad_() for x in (query, key, value)]
    out, lse = unattn.attention(*leaves, backend=name, return_lse=True, **OPTIONS[name], **options)
    return out, lse, *torch.autograd.grad(out, leaves, grad_out)


@pytest.mark.parametrize("is_causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_packed_equals_each_sequence_alone(name, number, dtype, is_causal):
    shape = shape_of(name, number)
    q_lens, kv_lens = ([n if ON_GPU else n // 64 + 1 for n in lens] for lens in shape[:2])
    sides = [(q_lens, shape.heads), (kv_lens, shape.heads_kv), (kv_lens, shape.heads_kv), (q_lens, shape.heads)]
    tensors = [torch.randn(1, sum(lens), heads, shape.dim, dtype=dtype, device=DEVICE) for lens, heads in sides]
    offsets = [torch.tensor([0, *lens]).cumsum(0) for lens in (q_lens, kv_lens)]
    with installed(name):
        packed = results(
            name, *tensors, is_causal=is_causal, cumulative_seqlen_Q=offsets[0], cumulative_seqlen_KV=offsets[1]
        )
        parts = zip(*(x.split(lens, 1) for x, (lens, _) in zip(tensors, sides, strict=True)), strict=True)
        alone = [
            torch.cat(each, 1) for each in zip(*(results(name, *x, is_causal=is_causal) for x in parts), strict=True)
        ]
    figures = []
    for got, expected in zip(packed, alone, strict=True):
        got, expected = got.detach().float(), expected.detach().float()
        error = torch.where(got == expected, 0, got - expected)
        figures += [error.abs().max(), error.norm() / expected.nan_to_num(neginf=0).norm()]
    largest, relative = torch.stack(figures).view(-1, 2).T.tolist()
    assert all(map(operator.le, largest, tolerances(name, dtype, shape))), (largest, shape)
    # An absolute limit alone would pass zeros, where long sequences make the values small.
    assert all(error < 0.02 for error in relative), (relative, shape)
