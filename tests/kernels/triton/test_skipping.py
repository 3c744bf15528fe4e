"""The lists of visible tiles, and the loops over them. These need a GPU or the interpreter."""

import functools
import math

import pytest
import torch

import unattn
from tests.conformance.test_wrong_lengths import CORRUPTIONS
from tests.harness.call import Call
from tests.harness.checker import assert_close, check
from tests.harness.running import results_of
from tests.harness.targets import DEVICE, TILE, problem_of
from tests.kernels.triton import test_kernels
from tests.kernels.triton.test_kernels import ONE_HEAD, normal
from tests.vendors import cute_double
from unattn.backends.triton import Triton
from unattn.device import describe_device
from unattn.problem import Inputs

pytest.importorskip("triton", minversion="3.6", reason="needs Triton")
from unattn.kernels.triton import block_lists, passes, skipping

pytestmark = test_kernels.pytestmark
SIDE = 2 * TILE  # a multiple of the side of every tile
WILD = -(2**30)
POSITIONS = torch.arange(5 * SIDE, device=DEVICE)
IS_USED = torch.tensor([False, True, False, True, True], device=DEVICE)[POSITIONS // SIDE]
VISIBLE = IS_USED[:, None] & IS_USED & ((POSITIONS[:, None] + POSITIONS) % 3 != 0)
MASKS = {
    "function": {"mask_mod": lambda b, h, q, kv: IS_USED[q] & IS_USED[kv] & ((q + kv) % 3 != 0)},
    "blocks": {"block_mask": IS_USED[::SIDE, None] & IS_USED[::SIDE], "block_size": SIDE},
    "bool": {"attn_mask": VISIBLE},
    "float": {"attn_mask": torch.where(VISIBLE, POSITIONS // (4 * SIDE) * 0.5, -math.inf)},
    "keys": {"attn_mask": IS_USED},
    "float-keys": {"attn_mask": torch.where(IS_USED, 0.0, -math.inf)},
}


@pytest.fixture
def launches(monkeypatch):
    """Gathers the tiles, the splits and the lists of each launch of the finder."""
    gathered, find = [], skipping.Finder.__call__

    def record(finder, call):
        lists = find(finder, call)
        gathered.append((finder._kernel.tiles, finder._splits, lists))
        return lists

    monkeypatch.setattr(skipping.Finder, "__call__", record)
    return gathered


@pytest.mark.parametrize("name", MASKS)
def test_hidden_tiles_are_never_read(name):
    def results(backend):
        tensors = [x.clone().requires_grad_() for x in qkv]
        return results_of(lambda *x: unattn.attention(*x, backend=backend, **MASKS[name]), *tensors)

    qkv = [normal(1, len(POSITIONS), 1, 64) for _ in range(3)]
    right = results("math")
    for tensor in qkv["keys" in name :]:
        tensor[:, ~IS_USED] = math.nan
    for got, expected in zip(results("triton"), right, strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("form", ["mask_mod", "attn_mask"])
def test_lists_hold_just_the_visible_tiles_and_know_the_full_ones(form, launches):
    def mask_mod(b, h, q, kv):
        POSITIONS[q]  # a capture that no kernel reads
        return (ids[q] == ids[kv]) | ((q * kv + h) % (SIDE * SIDE) == 1) | (kv < SIDE)

    ids, heads = POSITIONS // (2 * SIDE + 3), torch.arange(3, device=DEVICE)[:, None, None]
    visible = mask_mod(0, heads, POSITIONS[:, None], POSITIONS)
    query, key = (normal(1, len(POSITIONS), count, 64).requires_grad_() for count in (3, 1))
    options = {form: mask_mod if form == "mask_mod" else visible[None]}
    unattn.attention(query, key, key, is_causal=True, backend="triton", **options).sum().backward()

    assert len(launches) == 3 and any(splits > 1 for _, splits, _ in launches) == (form == "attn_mask")
    visible = visible.tril()
    for holds_keys, (tiles, _, (data, capacity, *_)) in zip((False, False, True), launches, strict=True):
        if holds_keys:
            blocks = visible.view(3, -1, tiles.queries, len(POSITIONS) // tiles.keys, tiles.keys).permute(3, 1, 0, 2, 4)
        else:  # a tile that ends within a token's heads stands for all of them
            firsts = range(0, 3 * len(POSITIONS), tiles.queries)
            rows = (visible[:, first // 3 : (first + tiles.queries + 2) // 3] for first in firsts)
            blocks = [x.split(tiles.keys, 2) for x in rows]
        for (count, *entries), row in zip(data.view(-1, capacity + 1).tolist(), blocks, strict=True):
            assert entries[:count] == [2 * tile + (not x.all()) for tile, x in enumerate(row) if x.any()]


@pytest.mark.parametrize(
    "options, lists",
    [
        ({"mask_mod": lambda b, h, q, kv: kv < 3}, 1),
        ({"mask_mod": lambda b, h, q, kv: kv < 3 + b}, 3),
        ({"mask_mod": lambda b, h, q, kv: kv < 3 + h}, 2),
        ({"mask_mod": lambda b, h, q, kv: kv < 3, "seqlens_KV": [2, 20 * SIDE, 1]}, 3),
        ({"attn_mask": torch.arange(20 * SIDE, device=DEVICE) < 3}, 1),
    ],
)
def test_lists_are_shared_where_the_mask_is(options, lists, launches):
    query, key = normal(3, 1, 4, 64), normal(3, 20 * SIDE, 2, 64)
    ours, right = (unattn.attention(query, key, key, backend=name, **options) for name in ("triton", "math"))
    assert_close(ours, right)
    ((_, _, (data, capacity, *_)),) = launches
    assert len(data) == lists * (capacity + 1)


def test_few_tiles_need_no_finder(launches):
    check(ONE_HEAD.but(q_lens=(TILE,), mask_mod="prefix"), "triton", DEVICE)
    assert {lists[0] for _, _, lists in launches} == {0}


def test_a_list_with_too_little_room_goes_on_through_every_tile(launches, monkeypatch):
    monkeypatch.setattr(skipping, "MOST_BYTES", 0)
    monkeypatch.setattr(skipping, "LEAST_CAPACITY", 2)
    check(ONE_HEAD.but(q_lens=(7 * TILE,), heads=2, heads_kv=1, block_size=(SIDE, SIDE)), "triton", DEVICE)
    assert all(data.view(-1, 3)[:, 0].max() > 2 for _, _, (data, *_) in launches)


@pytest.mark.parametrize("q_len, kv_len", [(1, 300 * TILE), (40 * TILE, 9)], ids=["decode", "key-gradients"])
def test_programs_share_a_list(q_len, kv_len):
    case = ONE_HEAD.but(q_lens=(q_len,), kv_lens=(kv_len,), mask_mod="by_head", score_mod="relative")
    check(case.but(grad=q_len > 1, capture_grad=q_len > 1), "triton", DEVICE)


def test_wrong_lengths_touch_nothing_outside_the_lists_and_tensors(monkeypatch):
    """On a CPU the front end always validates lengths, so this goes past it."""

    def fenced(tensor, fill):
        fence = torch.full_like(tensor, fill)
        fences.append(torch.cat([fence, tensor, fence]).chunk(3))
        return fences[-1][1]

    def allocate(device, shape, dtype, fill):
        return fenced(torch.full(shape, fill, dtype=dtype, device=device), fill)

    monkeypatch.setattr(skipping, "FEW_STEPS", 0)
    monkeypatch.setattr(skipping, "allocate_contiguous", functools.partial(allocate, fill=WILD))
    monkeypatch.setattr(passes, "allocate_contiguous", functools.partial(allocate, fill=0))  # some rows get no result
    case = ONE_HEAD.but(q_lens=(9, 20), kv_lens=(30, 4), q_form="gapped", kv_form="gapped", lengths_as="bounded")
    call, fences = Call(case, DEVICE, wild_padding=False), []
    ids = fenced(torch.zeros(8, device=DEVICE), math.nan)
    problem = problem_of(*call.args, **call.kwargs | {"mask_mod": lambda b, h, q, kv: ids[q] == ids[kv]})
    names = ("cumulative_seqlen_Q", "seqlens_Q", "cumulative_seqlen_KV", "seqlens_KV")
    qkv = [fenced(x.detach(), math.nan) for x in call.args]
    for corrupt in CORRUPTIONS:
        lengths = [corrupt(call.kwargs[name]).int() for name in names]
        inputs = Inputs(*qkv, None, None, None, *lengths, captures=(ids,))
        outputs = Triton().forward(problem, inputs)
        Triton().backward(problem, inputs, outputs, outputs.out, None)
        assert outputs.out.isfinite().all()
    lists = [parts for parts in fences if parts[0].dtype == torch.int32]
    assert lists and all((before == WILD).all() and (after == WILD).all() for before, _, after in lists)


@pytest.mark.parametrize("holds_keys", [False, True])
@pytest.mark.parametrize("options", [{}, {"window_size": (3 * TILE, TILE), "causal_type": "bottom_right"}], ids=str)
def test_the_lists_for_another_kernel_leave_out_just_the_hidden_blocks(holds_keys, options):
    query, key, size = normal(2, 5 * TILE + 3, 2, 16), normal(2, 7 * TILE - 5, 1, 16), (SIDE, TILE)
    prefix = torch.tensor([TILE + 1, 3 * TILE], device=DEVICE)
    given = {"mask_mod": lambda b, h, q, kv: (kv + h * TILE <= q) | (kv < prefix[b])} | options
    call = (problem_of(query, key, key, **given), Inputs(query, key, key, captures=(prefix,)), describe_device(DEVICE))
    (partial, full), (truly_partial, truly_full) = (
        [cute_double.listed_blocks(*lists[first : first + 2]) for first in (0, 2)]
        for lists in (each.list_blocks(*call, size, holds_keys) for each in (block_lists, cute_double))
    )
    assert torch.equal(partial ^ full, truly_partial | truly_full) and not (partial & full).any()
    assert not (full & ~truly_full).any() and 2 * full.sum() > truly_full.sum()
