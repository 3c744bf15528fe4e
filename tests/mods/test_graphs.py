"""A traced function means what it means in torch, and what is derived from its graph is right."""

import functools

import pytest
import torch

from tests.harness.random_functions import draw_captures, draw_source, function_of
from unattn.mods.distances import depends_only_on_distance, distance_terms
from unattn.mods.evaluate import evaluate
from unattn.mods.graph import in_order
from unattn.mods.intervals import bound_mask, input_name
from unattn.mods.mods import mods_of
from unattn.mods.trace import Tape

POSITIONS = torch.tensor([*range(40), 1000, 2**20, 2**29 - 1])
INDICES = {"b": torch.tensor(1), "h": torch.tensor(2), "q": POSITIONS[:, None], "kv": POSITIONS}
TABLE = torch.zeros(4, 9)


def trace(argument, function):
    tape = Tape(torch.empty(0))
    result = tape.run(argument, function)
    text = tape.finish(result, None) if argument == "score_mod" else tape.finish(None, result)
    learned = frozenset(number for number, x in enumerate(tape.captures) if x.requires_grad)
    return mods_of(text, torch.float32, learned), tape.captures


def run(results, inputs, captures):
    return evaluate(results, {name: x if x.is_floating_point() else x.int() for name, x in inputs.items()}, captures)


def on_every_pair(function, **inputs):
    return function(*torch.broadcast_tensors(*inputs.values()))


@pytest.mark.parametrize("seeds", [range(first, first + 100) for first in (0, 100, 200)], ids=str)
def test_random_masks(seeds):
    for source in (draw_source(seed, "mask_mod") for seed in seeds):
        function = function_of(source, draw_captures())
        mods, captures = trace("mask_mod", function)
        assert not mods.refusals, source
        nodes = in_order([mods.mask.graph]) if mods.mask else []
        values = run(nodes, INDICES, captures) if nodes else [torch.tensor(True)]
        assert (values[-1] == on_every_pair(function, **INDICES)).all(), source
        for node, value in zip(nodes, values, strict=False):
            assert (
                value.is_floating_point() or node.bounds[0] <= int(value.min()) <= int(value.max()) <= node.bounds[1]
            ), source


@pytest.mark.parametrize("seeds", [range(first, first + 75) for first in (0, 75)], ids=str)
def test_random_scores_and_their_derivatives(seeds):
    for source in (draw_source(seed, "score_mod") for seed in seeds):
        given = draw_captures()
        learned = [given[name].requires_grad_() for name in ("floats", "table", "scalar")]
        function, inputs = function_of(source, given), {"score": torch.randn(43, 43, requires_grad=True), **INDICES}
        (mods, captures), right = trace("score_mod", function), on_every_pair(function, **inputs)
        assert not mods.refusals, source
        close = functools.partial(torch.testing.assert_close, rtol=2e-3, atol=2e-3, msg=lambda text, s=source: s + text)
        slope, *sums = torch.autograd.grad(right.sum(), [inputs["score"], *learned], materialize_grads=True)
        with torch.no_grad():
            close(run([mods.score.graph], inputs, captures)[0], right.detach())
            close(run([mods.derivatives.slope], inputs, captures)[0].expand(43, 43), slope)
            ours = {id(x): torch.zeros_like(x) for x in learned}
            for load, derivative in mods.derivatives.by_load:
                partial, *where = (x.expand(43, 43) for x in run([derivative, *load.operands], inputs, captures))
                total = ours[id(captures[load.value])]
                total.index_put_(where, partial, accumulate=True) if where else total.add_(partial.sum())
        close(list(ours.values()), sums, atol=0.02)


def classify(graph, captures, queries, keys):
    """Whether each rectangle is certainly full, and certainly hidden. Positions are [rectangles, side]."""
    bounds, ends = bound_mask(graph), {}
    for side, positions in (("q", queries), ("kv", keys)):
        for number, term in enumerate(run(bounds.terms[side], INDICES | {side: positions}, captures)):
            for end, values in zip(("low", "high"), term.aminmax(dim=1), strict=True):
                ends[input_name(side, number, end)] = values[:, None] if side == "q" else values
    return [x.expand(len(queries), len(keys)) for x in run(bounds[1:], INDICES | ends, captures)]


def count_visible(function, queries, keys):
    return (
        on_every_pair(function, **INDICES | {"q": queries[:, None, :, None], "kv": keys[:, None, :]})
        .float()
        .mean((2, 3))
    )


@pytest.mark.parametrize("side", [1, 4])
def test_intervals_never_misjudge_a_rectangle(side):
    positions, decided = torch.arange(64).view(-1, side), []
    for source in (draw_source(seed, "mask_mod") for seed in range(200)):
        function = function_of(source, draw_captures())
        mods, captures = trace("mask_mod", function)
        if mods.mask:
            is_full, is_hidden = classify(mods.mask.graph, captures, positions, positions)
            share = count_visible(function, positions, positions)
            assert (share[is_full] == 1).all() and (share[is_hidden] == 0).all(), source
            decided.append((is_full | is_hidden).float().mean())
    assert sum(decided) / len(decided) > 0.5


IDS, BLOCKS = torch.arange(256) // 50, torch.rand(16, 16) < 0.3
COMMON_MASKS = {
    "streaming": lambda b, h, q, kv: (kv <= q) & ((q - kv < 64) | (kv < 16)),
    "frames": lambda b, h, q, kv: kv // 40 <= q // 40,
    "documents": lambda b, h, q, kv: IDS[q] == IDS[kv],
    "blocks": lambda b, h, q, kv: BLOCKS[q // 16, kv // 16],
    "halves": lambda b, h, q, kv: torch.where(
        q < 128, q // 32 == kv // 32, (kv >= 128) & (kv % 128 // 32 <= q % 128 // 32)
    ),
}


@pytest.mark.parametrize("name", COMMON_MASKS)
def test_intervals_alone_decide_the_common_masks(name):
    (mods, captures), positions = trace("mask_mod", COMMON_MASKS[name]), torch.arange(256).view(-1, 16)
    is_full, is_hidden = classify(mods.mask.graph, captures, positions, positions)
    share = count_visible(COMMON_MASKS[name], positions, positions)
    assert torch.equal(is_full, share == 1) and torch.equal(is_hidden, share == 0)


@pytest.mark.parametrize(
    "function, band, is_all",
    [
        (lambda b, h, q, kv: q >= kv, (-1, 0), True),
        (lambda b, h, q, kv: ~(kv > q + 3) & (q - 7 < kv), (6, 3), True),
        (lambda b, h, q, kv: q.new_ones((), dtype=torch.bool) & ((q - kv).abs() <= 5), (5, 5), True),
        (lambda b, h, q, kv: q > kv, (-1, 0), False),
        (lambda b, h, q, kv: (q >= kv) & (IDS[q] == IDS[kv]), (-1, 0), False),
        (lambda b, h, q, kv: (q >= kv) | (kv < 4), (-1, -1), False),
        (lambda b, h, q, kv: (q - kv).abs() >= 5, (-1, -1), False),
        (lambda b, h, q, kv: (q - kv).to(torch.int8) >= 0, (-1, -1), False),
    ],
)
def test_the_band_within_a_mask(function, band, is_all):
    mods, _ = trace("mask_mod", function)
    assert mods.band == band and (mods_of(mods.tape, torch.float32, omits_band=True).mask is None) == is_all


@pytest.mark.parametrize(
    "index, is_relative",
    [
        (lambda q, kv: (q - kv).clamp(-4, 4) + 4, True),
        (lambda q, kv: kv + 3 - q, True),
        (lambda q, kv: q + kv, False),
        (lambda q, kv: q // 2 - kv // 2, False),
        (lambda q, kv: kv, False),
        (lambda q, kv: (q + (2**31 - 5)).int().long() - kv, False),
    ],
)
def test_a_table_of_relative_positions_is_recognised(index, is_relative):
    mods, _ = trace("score_mod", lambda score, b, h, q, kv: score + TABLE[h, index(q, kv)])
    (load,) = (node for node in in_order([mods.score.graph]) if node.operation == "load")
    assert depends_only_on_distance(load) == is_relative


@pytest.mark.parametrize(
    "function, operations",
    [
        (lambda s, b, h, q, kv: s + TABLE[h, (q - kv).abs().float().log1p().long()], ["load"]),
        (lambda s, b, h, q, kv: s - TABLE[h, 0] * (q - kv), ["multiply"]),
        (lambda s, b, h, q, kv: s * TABLE[h, q - kv] + TABLE[h, kv] * (kv - q), ["cast", "load"]),
        (lambda s, b, h, q, kv: s + TABLE[h, 0] + TABLE[q, kv], []),
    ],
)
def test_the_largest_terms_of_the_distance_are_found(function, operations):
    terms = distance_terms([trace("score_mod", function)[0].score.graph])
    assert sorted(term.operation for term in terms) == operations
