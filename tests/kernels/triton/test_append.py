"""`append_kv` against a formula. Without a GPU these run on plain torch, and again on the kernel in the interpreter."""

import dataclasses
import math
import os
import pathlib
import subprocess
import sys

import pytest
import torch

import unattn
from tests.harness.targets import DEVICE, ON_GPU
from unattn.device import Device
from unattn.kernels.append import Append
from unattn.ops import append

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
F16, F32, F64, E4M3, E5M2 = torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2
HALF = F16 if IS_INTERPRETED else torch.bfloat16  # the interpreter truncates to bfloat16
ROOM, GUARD = 12, 64


@dataclasses.dataclass
class Case:
    lens: tuple = (3, 0, 9)
    new: int | tuple = 2  # a tuple is cumulative_seqlen_Q
    tokens: int = 8  # if packed
    page_size: int = 0
    heads: tuple = (3, 2)
    dims: tuple = (16, 16)
    rotary: tuple | None = (16, 0, False)  # dims, offset, interleaved
    positions: int = ROOM
    dtype: torch.dtype = HALF
    stored: torch.dtype | None = None
    descale: tuple | None = None  # a tuple in it is a tensor's shape
    memory: str = "plain"
    integers: torch.dtype = torch.int32

    def arguments(self):
        def normal(*shape, dtype=self.dtype):
            if self.memory == "strided":
                return torch.randn(shape[::-1], device=DEVICE).to(dtype).permute(*range(len(shape))[::-1])
            skipped = GUARD + (self.memory == "misaligned")
            self.buffers.append(torch.randn(skipped + math.prod(shape) + GUARD, device=DEVICE).to(dtype))
            return self.buffers[-1][skipped:-GUARD].view(shape)

        def integers(values):
            return torch.as_tensor(values).to(DEVICE, self.integers).repeat_interleave(2, -1)[..., ::2]

        self.buffers = []
        n, (heads, heads_kv), (dim, dim_v) = len(self.lens), self.heads, self.dims
        pages = (n * ROOM // self.page_size, self.page_size) if self.page_size else (n, ROOM)
        tokens, stored = (n, self.new) if isinstance(self.new, int) else (self.tokens,), self.stored or self.dtype
        if self.memory == "fused":  # vLLM's cache, and one projection
            caches = normal(pages[0], heads_kv, pages[1], dim + dim_v, dtype=stored).transpose(1, 2).split(self.dims, 3)
            query, key, value = normal(*tokens, heads + 2 * heads_kv, dim).split([heads, heads_kv, heads_kv], -2)
        else:
            caches = [normal(*pages, heads_kv, size, dtype=stored) if size else None for size in self.dims]
            query, key = normal(*tokens, heads, dim), normal(*tokens, heads_kv, dim)
            value = normal(*tokens, heads_kv, dim_v) if dim_v else None
        given = dict(key_cache=caches[0], value_cache=caches[1], key=key, value=value, query=query)
        given["seqlens_KV"] = integers(self.lens)
        if self.page_size:
            given["page_table"] = integers(torch.randperm(pages[0]).view(n, -1))
        if len(tokens) == 1:
            given["cumulative_seqlen_Q"] = integers(self.new)
        if self.rotary:
            tables = tuple(normal(self.positions, self.rotary[0] // 2, dtype=F32) for _ in range(2))
            given |= dict(rotary=tables, rotary_offset=self.rotary[1], rotary_interleaved=self.rotary[2])
        if self.descale:
            given["descale"] = [torch.rand(x, device=DEVICE) + 0.1 if type(x) is tuple else x for x in self.descale]
        return given


def formula(key_cache, value_cache, key, value, seqlens_KV, query, page_table=None, cumulative_seqlen_Q=None,
            rotary=None, rotary_offset=0, rotary_interleaved=False, descale=(None, None)):  # fmt: skip
    """The caches and the query afterwards, in float64, a token at a time and with complex numbers."""
    caches = [None if x is None else x.cpu().double().clone() for x in (key_cache, value_cache)]
    news = [None if x is None else x.cpu().double().flatten(0, -3).clone() for x in (key, value, query)]
    lens, (pages, page_size, heads_kv, _) = seqlens_KV.tolist(), key_cache.shape
    offsets = [i * key.shape[1] for i in range(len(lens) + 1)] if key.ndim == 4 else cumulative_seqlen_Q.tolist()
    table = [[i] for i in range(len(lens))] if page_table is None else page_table.tolist()
    for sequence, start in enumerate(lens):
        for position, token in enumerate(range(offsets[sequence], min(offsets[sequence + 1], len(news[0]))), start):
            if start < 0 or (rotary and position >= len(rotary[0])):
                continue
            if rotary:
                turn = torch.complex(*(x[position].cpu().double() for x in rotary))
                real = rotary_offset + torch.arange(len(turn)) * (2 if rotary_interleaved else 1)
                imaginary = real + (1 if rotary_interleaved else len(turn))
                for row in (news[0][token], news[2][token]):
                    turned = torch.complex(row[:, real], row[:, imaginary]) * turn
                    row[:, real], row[:, imaginary] = turned.real, turned.imag
            column = position // page_size
            if column < len(table[sequence]) and 0 <= table[sequence][column] < pages:
                for cache, new, scale in zip(caches, news, descale, strict=False):
                    scale = torch.as_tensor(1.0 if scale is None else scale).cpu().expand(len(lens), heads_kv)
                    if cache is not None:
                        cache[table[sequence][column], position % page_size] = new[token] / scale[sequence, :, None]
    return *caches, news[2].view(query.shape)


def check(case, given):
    expected, guards = formula(**given), [(x[:GUARD].clone(), x[-GUARD:].clone()) for x in case.buffers]
    read = {name: given[name].clone() for name in ("key", "query", "seqlens_KV")}
    rotated = unattn.append_kv(**given)
    for got, wanted in zip((given["key_cache"], given["value_cache"], rotated), expected, strict=True):
        if wanted is not None:
            limits = torch.finfo(got.dtype)
            slack = 1e-14 if got.dtype == F64 else max(2e-6, limits.smallest_normal * limits.eps)
            wanted = wanted.clamp(limits.min, limits.max)
            torch.testing.assert_close(got.cpu().double(), wanted, rtol=0.51 * limits.eps, atol=slack)
    for buffer, (before, after) in zip(case.buffers, guards, strict=True):
        assert torch.equal(torch.cat([buffer[:GUARD], buffer[-GUARD:]]).float(), torch.cat([before, after]).float())
    assert all(torch.equal(given[name].double(), copy.double()) for name, copy in read.items())


@pytest.fixture(params=["kernel", "torch"] if ON_GPU else ["kernel" if IS_INTERPRETED else "torch"])
def path(request, monkeypatch):
    monkeypatch.setattr(append, "_forms", type(append._forms)())
    if request.param == "torch":
        monkeypatch.setattr(append, "runs_on", lambda device: False)
    yield
    assert {form.launch is not None for form in append._forms.values()} == {request.param == "kernel"}


CASES = {
    "padded": Case(),
    "no rotary, unequal dims": Case(rotary=None, dims=(24, 40), dtype=F32),
    "interleaved": Case(rotary=(16, 0, True), page_size=4),
    "partial": Case(rotary=(6, 3, False), dims=(13, 5), page_size=1, integers=torch.int64),
    "partial interleaved": Case(rotary=(10, 1, True), page_size=3, integers=torch.int16),
    "packed with a head, a tail and an empty": Case(new=(1, 5, 5, 7), page_size=4, memory="fused"),
    "MLA": Case(new=(0, 1, 2, 3), tokens=3, page_size=6, heads=(2, 1), dims=(576, 0), rotary=(64, 512, True)),
    "many heads": Case(lens=(5,), new=1, heads=(20, 10), dims=(128, 128), rotary=(128, 0, False)),
    "many sequences": Case(lens=(1,) * 300, new=tuple(i // 43 for i in range(301)), heads=(1, 1), dims=(16, 0)),
    "strided": Case(memory="strided", page_size=4),
    "misaligned": Case(memory="misaligned"),
    "float64": Case(dtype=F64),
    "e4m3": Case(stored=E4M3, descale=((3, 2), 0.004), page_size=4, memory="fused"),
    "e5m2": Case(stored=E5M2, descale=((2,), (3, 1)), new=(0, 3, 4, 7)),
    "from float8": Case(dtype=E5M2, descale=(None, ())),
}


@pytest.mark.parametrize("name", CASES)
def test_it_matches_the_formula(name, path):
    for _ in range(2):  # the second call is remembered
        check(CASES[name], CASES[name].arguments())


def test_a_remembered_call_notices_other_strides_and_addresses(path):
    for memory in ("plain", "misaligned", "fused"):
        case = Case(memory=memory)
        check(case, case.arguments() | {"key": torch.randn(3, 2, 2, 16, dtype=HALF, device=DEVICE)})


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_float8_is_rounded_as_torch_rounds_it_but_saturates(dtype, path):
    every = torch.arange(-(2**15), 2**15).short().view(F16).float()
    key = torch.cat([every, every * (1 + 2**-20), every * 2**-9]).view(1, -1, 1, 4096)
    cache, top = torch.zeros(key.shape, dtype=dtype, device=DEVICE), torch.finfo(dtype).max
    unattn.append_kv(cache, None, key.to(DEVICE), None, [0])
    torch.testing.assert_close(
        cache.cpu().float(), key.clamp(-top, top).to(dtype).float(), rtol=0, atol=0, equal_nan=True
    )


WRONG = {
    "no room": Case(lens=(11, 12, 2**31 - 1), positions=20),
    "no rotary row": Case(lens=(4, -1, 5), positions=5, page_size=4),
    "wide lengths": Case(lens=(2**32 + 1, 2**63 - 1, 11), integers=torch.int64, page_size=4, rotary=None),
    "nothing fits": Case(lens=(12, -5, 99)),
    "offsets past the end": Case(new=(0, 2, 4, 99)),
}


@pytest.mark.parametrize("name", WRONG)
def test_tokens_without_a_place_are_left_out_when_lengths_are_not_read(name, path, monkeypatch):
    monkeypatch.setattr(append, "check_host_values", lambda call: None)  # as for lengths on a GPU
    check(WRONG[name], WRONG[name].arguments())


def test_wrong_pages_and_offsets_stay_in_bounds(path, monkeypatch):
    monkeypatch.setattr(append, "check_host_values", lambda call: None)
    case = Case(page_size=4)
    given = case.arguments()
    given["page_table"][0, 1], given["page_table"][2, 2] = -1, 9
    check(case, given)

    case = Case(new=(7, -(2**31), 2**31 - 1, 3), page_size=4)
    given = case.arguments()
    before = [x.clone() for x in case.buffers]
    assert unattn.append_kv(**given).isfinite().all()
    assert all(
        torch.equal(x[:GUARD], y[:GUARD]) and torch.equal(x[-GUARD:], y[-GUARD:])
        for x, y in zip(case.buffers, before, strict=True)
    )


@pytest.mark.gpu
def test_offsets_beyond_32_bits(room):
    cache = torch.zeros(2**18 + 8, 16, 8, 128, dtype=E4M3, device=DEVICE)
    key, table = torch.randn(1, 3, 8, 128, dtype=HALF, device=DEVICE), torch.tensor([[len(cache) - 1]], device=DEVICE)
    unattn.append_kv(cache, None, key, None, [13], page_table=table)
    assert torch.equal(cache[-1, 13:].float(), key[0].to(E4M3).float()) and not cache[:16].float().any()


@pytest.mark.gpu
def test_it_is_one_launch_and_never_synchronises():
    given = CASES["e4m3"].arguments()
    unattn.append_kv(**given)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            unattn.append_kv(**given)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    assert [x.name for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA] == ["append_tokens"]


@pytest.mark.gpu
def test_a_captured_append_follows_new_lengths():
    given, graph = CASES["interleaved"].arguments(), torch.cuda.CUDAGraph()
    unattn.append_kv(**given)
    with torch.cuda.graph(graph):
        rotated = unattn.append_kv(**given)
    given["seqlens_KV"].copy_(torch.tensor([7, 10, 1]))
    expected = formula(**given)
    graph.replay()
    for got, wanted in zip((given["key_cache"], given["value_cache"], rotated), expected, strict=True):
        torch.testing.assert_close(got.cpu(), wanted.to(HALF))


stands_in = pytest.mark.skipif(ON_GPU or IS_INTERPRETED, reason="stands in for a GPU")


@stands_in
def test_under_the_interpreter():
    pytest.importorskip("triton", minversion="3.7", reason="needs Triton's interpreter")
    command = [sys.executable, "-m", "pytest", "-p", "tests.harness.triton_interpreter", "-q", __file__]
    result = subprocess.run(command, cwd=pathlib.Path(__file__).parents[3], capture_output=True, text=True)
    assert result.returncode == 0 and "24 passed" in result.stdout, result.stdout[-6000:]


def compiled(case, arch, is_aligned=True):
    kernels = pytest.importorskip("unattn.kernels.triton.append", reason="needs Triton")
    given = case.arguments()
    names = ("key_cache", "value_cache", "key", "value", "query", "seqlens_KV", "cumulative_seqlen_Q", "page_table")
    descales = [x if torch.is_tensor(x) else None for x in given.get("descale", (None, None))]
    call = Append(*map(given.get, names), *given["rotary"], *descales, 1.0, 1.0, case.rotary[2], case.rotary[1])
    return kernels.AppendLaunch(call, Device("cuda", "amd" if "gfx" in arch else "nvidia", arch)).kernel(is_aligned)


@stands_in
@pytest.mark.parametrize("name, arch", [("MLA", "sm90"), ("e5m2", "sm90"), ("e4m3", "sm80"), ("e4m3", "gfx942")])
def test_it_compiles(name, arch):
    assert "store" in compiled(CASES[name], arch, is_aligned=name != "e5m2").runner.asm["ttir"]


@stands_in
def test_hopper_gets_vector_stores_and_a_dependent_launch():
    kernel = compiled(CASES["many heads"], "sm90").runner
    assert "st.global.v4" in kernel.asm["ptx"] and "st.global.b16" not in kernel.asm["ptx"]
    assert "griddepcontrol.wait" in kernel.asm["ptx"] and kernel.metadata.launch_pdl
