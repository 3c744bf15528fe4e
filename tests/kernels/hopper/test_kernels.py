"""Paths of the Hopper kernels that the conformance suite's small cases do not reach."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import unattn
from tests.harness.call import Call
from tests.harness.case import Case
from tests.harness.checker import assert_close, check
from tests.harness.oracle import attend_batch
from tests.harness.targets import DEVICE, forget_plans
from unattn.dispatch import failures
from unattn.kernels.cuda.sm90.variants import LONG_LOOP_FORWARD

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not unattn.is_hopper(), reason="needs a Hopper GPU")]
pytestmark += [pytest.mark.usefixtures("room")]
BASE = Case(dtype=torch.bfloat16, heads=6, sinks=True, lse_grad=True)
RAGGED = tuple((37 * index * index) % 450 for index in range(45))
# Far more tiles than blocks, so that each block goes from tile to tile and they add to dq in turn.
CROWDED = {
    "dense": BASE.but(q_lens=(700,) * 12),
    "causal-grouped": BASE.but(q_lens=(900,) * 6, heads=21, heads_kv=3, causal=True),
    "window": BASE.but(q_lens=(1500,) * 4, heads=16, heads_kv=8, window=(200, 30)),
    "packed": BASE.but(q_lens=RAGGED, q_form="packed", kv_form="packed", causal=True),
    "packed-cross": BASE.but(q_lens=RAGGED, kv_lens=RAGGED[::-1], q_form="packed", kv_form="gapped"),
    "gapped-cross": BASE.but(q_lens=RAGGED, kv_lens=RAGGED[::-1], q_form="gapped", kv_form="padded", causal=True),
    "reused-sums": BASE.but(q_lens=(1300,) * 9, kv_lens=(1000,) * 9, heads=11, window=(400, 0)),
    "padded": BASE.but(q_lens=(1300, 90, 0, 1100) * 4, q_form="padded", kv_form="padded", heads=12),
    "reused-sums-causal": BASE.but(q_lens=(1700,) * 8, heads=20, heads_kv=10, causal=True, deterministic=True),
    "small-causal": BASE.but(q_lens=(2100,), heads=7, causal=True, data="peaked"),
    "tiny": BASE.but(q_lens=(101,) * 70, kv_lens=(117,) * 70, data="peaked"),
    "short": BASE.but(q_lens=(250,) * 30, data="peaked"),
    "one-key-tile": BASE.but(q_lens=(2000,) * 3, kv_lens=(77,) * 3),
    "short-keys": BASE.but(q_lens=(5000,), kv_lens=(300,), heads=2),
    "split-keys": BASE.but(q_lens=(3, 0, 40), kv_lens=(9000, 50, 4000), q_form="packed", kv_form="padded", causal=True),
    "even-waves": BASE.but(q_lens=(1,) * 23, kv_lens=(300,) * 23, heads=16, heads_kv=8, grad=False),
    "half-waves": BASE.but(q_lens=(2,) * 18, kv_lens=(900,) * 18, heads=24, heads_kv=8, data="peaked", grad=False),
    "dense-cache": BASE.but(q_lens=(3,) * 5, kv_lens=(2500,) * 5, heads=12, heads_kv=3, causal=True, data="peaked"),
    "paged": BASE.but(q_lens=(1,) * 45, kv_lens=RAGGED, kv_form="paged", heads=16, heads_kv=8, page_size=8),
}


@pytest.mark.parametrize("dim, dim_v", [(16, 32), (64, 64), (72, 72), (128, 128), (192, 128), (152, 160), (256, 256)])
@pytest.mark.parametrize("name", CROWDED)
def test_crowded(name, dim, dim_v):
    check(CROWDED[name].but(dim=dim, dim_v=dim_v), "hopper", DEVICE)


@pytest.fixture
def long_loop_tiling(monkeypatch):
    """Every forward pass takes it, though few of these are long enough to choose it."""
    from unattn.kernels.cuda.sm90 import forward

    def forget():
        forget_plans(), forward.bind.cache_clear(), forward._setup.cache_clear()

    monkeypatch.setattr(forward, "forward_tilings", lambda work: (LONG_LOOP_FORWARD,))
    forget()
    yield
    forget()


@pytest.mark.usefixtures("long_loop_tiling")
@pytest.mark.parametrize(
    "options",
    [{"dim": 64, "data": "peaked"}, {"dim": 40, "dim_v": 56, "dtype": torch.float16, "max_logit": True}],
    ids=["peaked", "odd"],
)
@pytest.mark.parametrize("name", [name for name, case in CROWDED.items() if case.kv_form not in ("padded", "paged")])
def test_the_long_loop_tiling(name, options):
    check(CROWDED[name].but(grad=False, **options), "hopper", DEVICE)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True)


def attend(*qkv, **options):
    out = unattn.attention(*qkv, backend="hopper", **options)
    return out, *torch.autograd.grad(out, qkv, qkv[0].detach())


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"window_size": (300, 40)}], ids=str)
def test_key_order_repeats_bit_for_bit(dim, options):
    qkv = normal(3, 1900, 16, dim), normal(3, 1900, 8, dim), normal(3, 1900, 8, dim)
    first = attend(*qkv, deterministic=True, **options)
    for _ in range(10):
        assert all(map(torch.equal, first, attend(*qkv, deterministic=True, **options)))
    for strict, free in zip(first, attend(*qkv, **options), strict=True):
        assert_close(strict.detach(), free.detach().double(), "the deterministic result")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rise", [6, 30, 400, 3000])
@pytest.mark.parametrize("has_long_blocks", [False, True])
def test_scores_that_outgrow_the_first_block(dtype, rise, has_long_blocks, request):
    """The softmax's reference goes stale a little, past its limit, past float32's range, and into huge values."""
    if has_long_blocks:
        request.getfixturevalue("long_loop_tiling")
    query, key, value = (normal(1, 600, 2, 64, dtype=dtype).detach() for _ in range(3))
    query[..., 0] = 8
    key[:, :, :, 0] = (torch.arange(600, device=DEVICE) // 150 * rise / 3)[:, None]
    out, lse = unattn.attention(query, key, value, return_lse=True, backend="hopper")
    right_out, right_lse = attend_batch(query.double(), key.double(), value.double())
    assert_close(out, right_out, "out")
    assert (lse - right_lse.view_as(lse)).abs().max() < 5e-3


def test_split_keys_keep_their_shares_beside_huge_scores():
    """All scores are equal, and the last split has the fewest keys."""
    check(Case(q_lens=(1,), kv_lens=(1030,), data="very_large", dtype=torch.bfloat16, grad=False), "hopper", DEVICE)


def test_a_wholly_clipped_box_touches_nothing():
    """Each tensor has an allocation to itself, with unmapped addresses on both sides."""
    torch.cuda.empty_cache()
    qkv = [normal(1, 900, 30, 256) for _ in range(3)]
    for result in attend(*qkv, seqlens_Q=[100, 0, 431, 300]):
        assert result[:, :831].isfinite().all() and result[:, :831].any() and not result[:, 831:].any()


def test_streams_do_not_share_a_queue():
    qkvs = [[normal(4, 1000, 16, 64) for _ in range(3)] for _ in range(4)]
    expected = [attend(*qkv, deterministic=True) for qkv in qkvs]
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream() for _ in qkvs], []
    for stream, qkv in list(zip(streams, qkvs, strict=True)) * 5:
        with torch.cuda.stream(stream):
            results.append(attend(*(x.detach().requires_grad_() for x in qkv), deterministic=True))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, got, right)) for got, right in zip(results, expected * 5, strict=True))


def test_threads_on_one_stream_do_not_share_a_backward_queue():
    qkvs = [[normal(1, 2048, 2, 128) for _ in range(3)] for _ in range(4)]

    def count_wrong(qkv):
        with torch.autograd.set_multithreading_enabled(False):
            results = [attend(*qkv)[2:] for _ in range(150)]
        return sum(
            not all(torch.allclose(*pair, atol=0.02) for pair in zip(x, right[id(qkv)], strict=True)) for x in results
        )

    right = {id(qkv): attend(*qkv)[2:] for qkv in qkvs}
    assert all(x.abs().max() > 0.2 for grads in right.values() for x in grads)
    with ThreadPoolExecutor(len(qkvs)) as threads:
        assert sum(threads.map(count_wrong, qkvs)) == 0


@pytest.mark.parametrize("dim, longest, most", [(128, 8, 5.3), (128, 300, 7.6), (256, 8, 11)])
def test_backward_scratch_follows_the_tokens_and_not_the_sequences(dim, longest, most):
    """The results are 4 times the query. At head dim 128, a sequence's block of statistics is as large as 8 queries.

    At head dim 256 every sequence has a float sum, of at least 16 rows.
    """
    lengths = [8] * 8000 + [longest]
    qkv = [normal(1, sum(lengths), 4, dim) for _ in range(3)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = attend(*qkv, seqlens_Q=lengths)
    assert torch.cuda.max_memory_allocated() - before < most * qkv[0].nbytes
    last = [x[:, -longest - 16 :].detach().requires_grad_() for x in qkv]
    for got, right in zip(results, attend(*last, seqlens_Q=lengths[-3:]), strict=True):
        assert_close(got[:, -longest - 16 :].detach(), right.detach())


def test_a_new_length_compiles_nothing():
    from unattn.kernels.cuda.sm90.program import load_programs

    def run(queries, keys):
        qkv = normal(2, queries, 8, 128), normal(2, keys, 2, 128), normal(2, keys, 2, 128)
        attend(*qkv, is_causal=True, causal_type="bottom_right")

    run(100, 100)
    loaded = load_programs.cache_info().misses
    for lengths in [(1, 1), (1, 30000), (197, 197), (9000, 77), (4096, 4096)]:
        run(*lengths)
    assert load_programs.cache_info().misses == loaded


def test_auto_moves_on_if_a_kernel_does_not_load(monkeypatch):
    from unattn.kernels.cuda.sm90 import program

    monkeypatch.setattr(failures, "_reasons", {})
    monkeypatch.setattr(failures, "_warned", set())
    monkeypatch.setattr(program, "cached_cubin", lambda *_: b"not a cubin")
    program.load_programs.cache_clear()
    forget_plans()
    qkv = [normal(1, 333, 3, 88).detach() for _ in range(3)]
    with pytest.warns(UserWarning, match="slower than it should be.*hopper could not prepare"):
        explanation = unattn.explain(*qkv)
    assert explanation.backend not in ("hopper", None)
    assert "could not prepare its kernel" in explanation.refusals["hopper"][0]
    assert_close(unattn.attention(*qkv), attend_batch(*(x.double() for x in qkv))[0], "out")
    forget_plans()


@pytest.mark.parametrize("dim, dim_v", [(64, 64), (80, 96), (128, 128), (192, 128)])
@pytest.mark.parametrize("name", ["dense", "causal-grouped", "window", "gapped-cross", "split-keys", "paged"])
def test_crowded_in_float8(name, dim, dim_v):
    case = CROWDED[name].but(dim=dim, dim_v=dim_v, fp8="qkv", descale="heads", lse_grad=False)
    check(case, "hopper", DEVICE)


@pytest.mark.parametrize(
    "options",
    [{"softcap": 3.0, "max_logit": True}, {"alibi": "bh"}, {"mask": "float"}, {"mask": "bool", "mask_axes": "bk"}],
    ids=str,
)
def test_float8_scores_take_every_option(options):
    case = BASE.but(q_lens=(300, 300), dim=128, causal=True, fp8="qkv", descale="heads", lse_grad=False)
    check(case.but(**options), "hopper", DEVICE)


@pytest.mark.parametrize("descale", [1.0, -1.0, 0.0])
@pytest.mark.parametrize("lead", [0, 13, -40, 5000])
def test_float8_error_is_that_of_one_stretch_over_a_long_mainloop(lead, descale):
    """The first key's score leads by `lead`. Values have a mean, of which the tensor cores lose more as a sum grows."""
    query, key, value = (normal(1, tokens, 2, 128).detach() for tokens in (132 * 64, 2**16, 2**16))
    query[..., 0], key[..., 0], value = 448, 0, value + 1
    key[:, 0, :, 0], value[:, 0] = lead * 128**0.5 / 448 * descale, 0.25
    stored = [x.to(torch.float8_e4m3fn) for x in (query, key, value)]
    options = {"descale": (descale, None, None), "backend": "hopper"}
    assert unattn.explain(*stored, **options).fp8_products
    out = unattn.attention(*stored, **options)[:, :64]
    right, _ = attend_batch(stored[0][:, :64].double() * descale, *(x.double() for x in stored[1:]))
    assert (out - right).norm() < 0.03 * right.norm()


def test_a_tensor_map_depends_on_its_address_only_in_its_first_word(monkeypatch):
    from unattn.kernels.cuda import driver

    layouts = [
        ((64, 2, 8, 1, 1), (128, 256, 16, 16)),
        ((128, 8, 2**30, 999, 2**30 + 1), (256, 2048, 2048, 2**34 - 2048)),
    ]
    tensors = [torch.empty(size, dtype=torch.uint8, device=DEVICE) for size in (512, 2**20, 2**28)]
    for (sizes, strides), tensor, offset in itertools.product(layouts, tensors, (0, 16, 256)):
        arguments = (DEVICE.index, 2, sizes, strides, (64, 1, 8, 1, 1))
        usual = driver.map_layout(*arguments)
        with monkeypatch.context() as patch:
            patch.setattr(driver, "_ANY_ADDRESS", tensor.data_ptr() + offset)
            assert driver.map_layout.__wrapped__(*arguments) == usual


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd"])
@pytest.mark.parametrize("queries, keys", [(1, 300), (1, 9000), (2000, 2000)])
def test_a_repeated_call_equals_the_first(layout, queries, keys):
    """One tile for each block, split keys, and a queue; then tensors that lie otherwise, or must be copied."""
    case = Case(q_lens=(queries,) * 3, kv_lens=(keys,) * 3, heads=8, heads_kv=2, dim=128, dim_v=64, layout=layout)
    case = case.but(dtype=torch.bfloat16, grad=False, lse=False)
    for strides in ("contiguous", "permuted", "offset1", "stepped"):
        call = Call(case.but(strides=strides), DEVICE)
        forget_plans()
        first, _, again = (unattn.attention(*call.args, backend="hopper", **call.kwargs) for _ in range(3))
        assert torch.equal(first, again) and first.stride() == again.stride() and first.any()
