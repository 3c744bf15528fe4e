"""Our Triton kernels without a GPU: compiled for each architecture, and run under the interpreter."""

import re
import subprocess
import sys
import tempfile

import pytest
import torch

from tests.harness.random_functions import function_of
from tests.harness.targets import ON_GPU, problem_of
from unattn.architectures import architecture_of
from unattn.backends import BUILT_IN
from unattn.backends.triton import Triton
from unattn.device import Device
from unattn.dispatch.checks.samples import samples_like
from unattn.dispatch.order import in_order
from unattn.problem import KeyIndices, Mask, Problem, Side

pytest.importorskip("triton", minversion="3.6", reason="needs Triton")
import triton

from tests.kernels.triton import printed
from unattn.kernels.triton import loader, passes, tiling

pytestmark = pytest.mark.skipif(ON_GPU or loader.IS_INTERPRETED, reason="stands in for a GPU")
ARCHITECTURES = ("sm80", "sm86", "sm90", "sm100", "sm120", "gfx942", "gfx950")
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
DENSE = Side("dense", 2, 1024, 1024)
PLAIN = Problem(torch.device("cuda"), BF16, BF16, BF16, 2, DENSE, DENSE, 8, 2, 128, 128, scale=0.1)
PAGED_FP8 = PLAIN._replace(q=Side("dense", 2, 1, 1), kv=Side("paged", 99, 16, 1024), key_dtype=E4M3, value_dtype=E4M3)
EVERY_OPTION = PLAIN._replace(
    dim=72, dim_v=64, softcap=2.0, alibi=True, dropout_p=0.1, mask=Mask(BF16, (1, 8, 1024, 1024)), mask_grad=True
)
LATENT = PLAIN._replace(heads=128, heads_kv=1, dim=576, dim_v=512)
LISTS = KeyIndices(1, 2048)


def gpu(arch):
    return Device("cuda", "amd" if arch.startswith("gfx") else "nvidia", arch, multiprocessors=100)


def with_functions(tokens=1024):
    ids, blocks = torch.zeros(tokens, dtype=torch.int64), torch.ones(-(-tokens // 64), 1, dtype=torch.bool)
    table, pair = torch.zeros(8, 9, requires_grad=True), torch.zeros(tokens, tokens, dtype=BF16, requires_grad=True)
    unread = torch.zeros(tokens, dtype=torch.complex64)
    return problem_of(
        *[torch.zeros(1, tokens, 8, 64, dtype=BF16)] * 3,
        score_mod=lambda score, b, h, q, kv: score.tanh() + table[h, (q - kv).clamp(-4, 4)] + pair[q, kv],
        mask_mod=lambda b, h, q, kv: (unread[q], ids[q] == ids[kv])[1],
        block_mask=blocks,
        block_size=64,
        attn_mask=torch.ones(tokens, tokens, dtype=torch.bool),
    )


def compiled(problem, arch, backward=True):
    directions = (False, True) if backward else (False,)
    return [kernel for each in directions for kernel in passes.kernels_for(problem, gpu(arch), each)]


def assert_fit(kernels, arch):
    assert max(kernel.runner.metadata.shared for kernel in kernels) <= tiling.shared_memory(gpu(arch))


def spills(kernel):
    """Registers on AMD, and bytes of stack on NVIDIA."""
    if "amdgcn" in kernel.runner.asm:
        return int(re.search(r"\.vgpr_spill_count: +(\d+)", kernel.runner.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(kernel.runner.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.skipif(triton.__version__ != "3.7.1", reason="the tiles were fitted to the registers of Triton 3.7.1")
@pytest.mark.parametrize("arch", ["sm80", "sm100", "sm120", "gfx942", "gfx950", "gfx1100"])
def test_untimed_tiles_do_not_spill_on_a_plain_call(arch):
    assert [spills(kernel) for kernel in compiled(PLAIN, arch)] == [0] * 4


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "gfx1100"])
def test_the_tables_tiles_compile_and_fit(arch):
    forward, merge, grad_query, grad_keys = compiled(PLAIN, arch)
    decode, _ = compiled(PAGED_FP8, arch, backward=False)
    named = {"forward": forward, "decode": decode, "grad_query": grad_query, "grad_keys": grad_keys}
    assert_fit([merge, *named.values()], arch)
    for name, kernel in named.items():
        assert kernel.tiles == next(tiling.candidates(name, kernel.constants[0], gpu(arch))), name


@pytest.mark.parametrize("arch", ["sm90", "gfx942"])
def test_every_option_at_once_compiles(arch):
    assert_fit(compiled(EVERY_OPTION, arch), arch)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_key_indices_compile_and_fit(arch):
    assert_fit(compiled(LATENT._replace(key_indices=LISTS), arch), arch)


@pytest.mark.parametrize("arch", ["sm90", "gfx942"])
def test_key_indices_compile_with_every_option(arch):
    assert_fit(compiled(EVERY_OPTION._replace(key_indices=LISTS, mods=with_functions().mods), arch), arch)
    assert_fit(compiled(PAGED_FP8._replace(key_indices=LISTS), arch, backward=False), arch)


def test_a_latent_cache_trains():
    assert_fit(compiled(LATENT, "sm90"), "sm90")


@pytest.mark.parametrize("arch", ["sm80", "sm89", "sm100", "sm120", "gfx942", "gfx950", "gfx1100"])
def test_every_option_and_functions_compile_for_every_family(arch, request):
    if request.config.getoption("sweep") < 400:
        pytest.skip("takes minutes; run it with --sweep 400")
    assert_fit(compiled(EVERY_OPTION._replace(mods=with_functions().mods), arch), arch)


@pytest.mark.parametrize("arch", ["sm90", "sm80", "gfx942"])
def test_functions_compile_once_for_every_length(arch):
    kernels = compiled(with_functions(), arch)
    assert_fit(kernels, arch)
    assert [kernel.runner.name for kernel in kernels].count("find_tiles") == 3
    for first, second in zip(kernels, compiled(with_functions(48), arch), strict=True):
        assert first is second


def test_blocks_of_64_get_tiles_that_fit_them():
    kernels = compiled(with_functions(), "sm80")
    assert max(max(x.tiles.queries, x.tiles.keys) for x in kernels if x.runner.name == "find_tiles") == 64


def test_loops_over_lists_are_pipelined_and_take_one_softmax():
    forward, *others = compiled(with_functions(), "sm90")
    for kernel in (forward, *(x for x in others if x.runner.name.startswith("differentiate"))):
        code = kernel.runner.asm["ttgir"]
        assert len(re.findall(rf"local_alloc : \(\) -> !ttg.memdesc<{kernel.tiles.stages}x\d+x64xbf16", code)) == 2
        assert len(re.findall(r"math.exp2 .* tensor<\d+x\d+x", code)) == 1


@pytest.mark.parametrize("arch", ["sm90", "gfx942"])
def test_every_operation_compiles(arch):
    groups = {"x": (printed.OF_FLOATS, "float", "double"), "i": (printed.OF_INTEGERS, "short", "long")}
    terms = [
        f"(lambda {name}: {' + '.join(f'({each}).float()' for each in expressions)})(values[q, kv].{conversion}())"
        for name, (expressions, *conversions) in groups.items()
        for conversion in conversions
    ]
    function = function_of(f"lambda score, b, h, q, kv: {' + '.join(terms)}", {"values": torch.zeros(9, 9).double()})
    kernel, _ = printed.build("score_mod", function, printed.Tile(range(8), range(16)), gpu(arch))
    assert kernel.runner.kernel


def test_hopper_gets_tensor_cores_and_pipelined_vector_loads():
    forward, _, *backward = compiled(PLAIN, "sm90")
    for kernel in (forward, *backward):
        ptx = kernel.runner.asm["ptx"]
        assert "wgmma.mma_async" in ptx and "cp.async.cg.shared.global" in ptx
        assert "ld.global.b16" not in ptx


def test_float32_is_split_on_hopper_and_never_rounded_to_tf32():
    problem = PLAIN._replace(dtype=torch.float32, key_dtype=torch.float32, value_dtype=torch.float32, dim=32, dim_v=32)
    on_hopper, on_ampere = (compiled(problem, arch, backward=False)[0].runner.asm for arch in ("sm90", "sm80"))
    assert on_hopper["ttir"].count("= tt.dot ") == 12 and "tf32" not in on_hopper["ptx"]
    assert "fma.rn.f32" in on_ampere["ptx"] and "mma.sync" not in on_ampere["ptx"]


@pytest.mark.parametrize("dim", [40, 96])
def test_float32_keeps_wgmma_at_a_head_dim_that_is_no_power_of_two(dim):
    dtypes = dict.fromkeys(("dtype", "key_dtype", "value_dtype"), torch.float32)
    kernel = compiled(PLAIN._replace(dim=dim, dim_v=dim, **dtypes), "sm90", backward=False)[0]
    assert "wgmma.mma_async" in kernel.runner.asm["ptx"]


def test_float32_goes_first_only_at_the_shapes_where_it_leads():
    problem = PLAIN._replace(dtype=torch.float32, key_dtype=torch.float32, value_dtype=torch.float32, softcap=1.0)
    few, bias = Side("dense", 2, 100, 100), Mask(torch.float32, (1, 8, 1024, 1024))

    def leads(dim, **changes):
        sized = problem._replace(dim=dim, dim_v=dim, **changes)
        return [Triton().drawback(sized, gpu("sm90"), backward) is None for backward in (False, True)]

    assert leads(64, q=few) == leads(128) == [True, True] and leads(128, q=few) == leads(320) == [False, False]
    assert leads(256) == leads(256, q=Side("dense", 2, 1, 1)) == [True, False]
    assert leads(64, mask=bias, mask_grad=True) == [True, False]


@pytest.mark.parametrize("arch, problem", [("sm90", PLAIN), ("gfx942", EVERY_OPTION)], ids=["sm90", "gfx942"])
def test_the_higher_passes_compile_and_fit(arch, problem):
    assert_fit([x for second in (False, True) for x in passes.kernels_for(problem, gpu(arch), second, True)], arch)


def test_short_sequences_take_one_kernel_a_pass_and_so_does_their_first_use_check():
    side, bias = Side("dense", 4096, 49, 49), Mask(BF16, (1, 2, 49, 49))
    windows = PLAIN._replace(sequences=4096, q=side, kv=side, heads=2, dim=32, dim_v=32, mask=bias, mask_grad=True)
    kernels = compiled(windows, "sm90")
    assert [x.runner.name for x in kernels] == ["attend_short", "differentiate_short"]
    assert all(x is y for x, y in zip(kernels, compiled(samples_like(windows)[0], "sm90"), strict=True))
    assert in_order(BUILT_IN, gpu("sm90"), windows)[0].name == "triton"
    for other in (windows._replace(sequences=8), windows._replace(q=Side("dense", 4096, 1, 1))):
        assert in_order(BUILT_IN, gpu("sm90"), other)[0].name == "hopper"


def test_lengths_counts_forms_and_bands_share_one_kernel():
    packed, padded = Side("packed", 1, 4097, 333), Side("padded", 17, 1, 1)
    other = PLAIN._replace(sequences=17, q=packed, kv=padded, heads=3, heads_kv=3, left=5, right=0, sinks=True)
    for first, second in zip(compiled(PLAIN, "sm90"), compiled(other, "sm90"), strict=True):
        assert first is second


def test_batch_invariance_has_one_tile_for_decoding_prefill_and_every_option():
    decode = PAGED_FP8._replace(key_dtype=BF16, value_dtype=BF16)
    masked = PLAIN._replace(alibi=True, mask=Mask(BF16, (1, 8, 1024, 1024)))
    kernels = [x for each in (decode, masked) for x in compiled(each._replace(batch_invariant=True), "sm90", False)]
    assert [(x.tiles.queries, x.tiles.keys, x.tiles.warps) for x in kernels] == [(64, 64, 4)] * 2


def test_tiles_shrink_to_fit_and_then_are_refused(monkeypatch):
    small = PLAIN._replace(dim=16, dim_v=16)
    monkeypatch.setitem(tiling.TABLE["rtx"], "forward", {16: (32, 16, 4, 1)})
    without_memory = architecture_of("sm87")._replace(shared_kib=0)
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match=r"need \d+ bytes of shared .* sm87 has 0"):
        patch.setattr(tiling, "architecture_of", lambda _: without_memory)
        compiled(small, "sm87", backward=False)

    monkeypatch.setitem(tiling.TABLE["rtx"], "forward", {128: (64, 64, 4, 5)})
    forward, _ = compiled(PLAIN, "sm89", backward=False)
    assert forward.tiles.stages < 5 and forward.runner.metadata.shared <= tiling.shared_memory(gpu("sm89"))


@pytest.mark.parametrize("dim, dim_v", [(64, 32), (128, 32)])
def test_code_that_ptxas_gets_wrong_is_never_used(dim, dim_v):
    """Keys and values are widened into the same shared memory, with different swizzles."""
    problem = PLAIN._replace(key_dtype=E4M3, value_dtype=E4M3, dim=dim, dim_v=dim_v)
    assert "wgmma" not in compiled(problem, "sm90", backward=False)[0].runner.asm["ptx"]
    assert "wgmma" in compiled(problem._replace(dim_v=dim), "sm90", backward=False)[0].runner.asm["ptx"]


def test_old_gpus_and_oversized_calls_are_refused():
    assert "sm80" in Triton().probe(gpu("sm75"))
    huge = PLAIN._replace(q=Side("dense", 2, 2**27, 2**27))
    assert "for each KV head" in Triton().refusals(huge, gpu("sm90"), backward=False)[0]


def test_functions_are_refused_with_their_reasons():
    qkv, learned = [torch.zeros(1, 9, 1, 64, dtype=BF16)] * 3, with_functions()._replace(deterministic=True)
    other = problem_of(*qkv, score_mod=lambda score, b, h, q, kv: score.atan())
    assert Triton().refusals(other, gpu("sm90"), backward=False) == other.mods.refusals != []
    assert Triton().refusals(learned, gpu("sm90"), backward=False) == []
    for problem in (learned, PLAIN._replace(key_indices=LISTS, deterministic=True)):
        assert "atomics" in Triton().refusals(problem, gpu("sm90"), backward=True)[0]


def test_the_cache_keys_do_not_depend_on_which_kernel_came_first():
    script = """
import sys
from unattn.device import Device
from unattn.kernels.triton import loader
loader.load_compaction(Device("cuda", "nvidia", "sm90"))
print(sorted(getattr(loader, name).cache_key for name in sys.argv[1:]))
"""
    names = ["attend", "push_forward"]
    first, second = (subprocess.check_output([sys.executable, "-c", script, *each]) for each in (names, names[::-1]))
    assert first == second
