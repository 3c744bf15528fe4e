"""`score_mod`, `mask_mod` and `block_mask` as callers use them."""

import io
import math
import warnings

import pytest
import torch
from torch.nn.attention import flex_attention as flex

import unattn
from tests.harness.checker import assert_close
from tests.harness.random_functions import draw_captures, draw_source, function_of
from tests.harness.running import DENSE, assert_same, results_of
from tests.harness.targets import DEVICE, DTYPE, problem_of

REACH = 3
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def qkv(tokens=150, grad=False, dtype=DTYPE):
    return [torch.randn(2, tokens, 3, 64, device=DEVICE).to(dtype).requires_grad_(grad) for _ in range(3)]


def on_dense_mask(query, key, value, mask_mod=None, bias=None, **options):
    b, h, q, kv = torch.meshgrid(
        *(torch.arange(n, device=DEVICE) for n in (2, 3, query.shape[1], key.shape[1])), indexing="ij"
    )
    mask = mask_mod(b, h, q, kv) if mask_mod else bias(b, h, q, kv)
    return unattn.attention(query, key, value, attn_mask=mask, backend="math", **options)


def on_flex(*tensors, **options):
    return flex.flex_attention(*(x.transpose(1, 2).float() for x in tensors), **options).transpose(1, 2)


@pytest.mark.parametrize("seed", range(6))
def test_random_functions_match_eager_flex(target, backend, seed):
    target.require(DENSE.but(score_mod="relative", mask_mod="prefix"))
    captures, tensors = draw_captures(DEVICE), qkv()
    score_mod, mask_mod = (function_of(draw_source(seed, name), captures) for name in ("score_mod", "mask_mod"))
    if DEVICE.type == "cpu":  # where flex has no backward pass
        block_mask = flex.create_block_mask(mask_mod, 2, 3, 150, 150, DEVICE)
        ours = unattn.attention(*tensors, score_mod=score_mod, mask_mod=mask_mod, backend=backend)
        return assert_close(ours, on_flex(*tensors, score_mod=score_mod, block_mask=block_mask))
    tensors, table = [x.requires_grad_() for x in tensors], captures["table"].requires_grad_()

    def results(attend, function, **options):
        def biased(score, b, h, q, kv):  # a term that is constant along the keys has only rounding for a gradient
            return function(score, b, h, q, kv) + table[kv % len(table), h]

        return results_of(lambda *x: attend(*x[:3], score_mod=biased, **options), *tensors, table)

    # On a GPU, torch 2.11 cannot vmap logsigmoid.
    for_flex = function_of(draw_source(seed, "score_mod").replace("F.logsigmoid(", "-F.softplus(-"), captures)
    ours = results(unattn.attention, score_mod, mask_mod=mask_mod, backend=backend)
    right = results(on_flex, for_flex, block_mask=flex.create_block_mask(mask_mod, 2, 3, 150, 150, DEVICE))
    for got, expected in zip(ours, right, strict=True):
        assert (got is None) == (expected is None) and (got is None or assert_close(got, expected, dtype=DTYPE) is None)


def test_a_changed_number_or_tensor_is_never_stale(monkeypatch):
    tensors, ids = qkv(), torch.zeros(150, dtype=torch.int64, device=DEVICE)

    def mask_mod(b, h, q, kv):
        return (ids[q] == ids[kv]) & (kv % REACH != 1)

    def check():
        for _ in range(3):
            assert_close(unattn.attention(*tensors, mask_mod=mask_mod), on_dense_mask(*tensors, mask_mod))

    check()
    ids.data[70:] = 1  # which the tensor's version does not see
    check()
    monkeypatch.setitem(globals(), "REACH", 4)
    check()
    with torch.inference_mode():
        ids = torch.arange(300, device=DEVICE)[::2] // 40
        check()
        ids[:] = 0
        check()


@pytest.mark.gpu
def test_a_graph_replays_with_new_contents():
    tensors, ids = qkv(700), torch.zeros(700, dtype=torch.int64, device=DEVICE)
    blocks = torch.ones(6, 6, dtype=torch.bool, device=DEVICE)
    options = {"mask_mod": lambda b, h, q, kv: ids[q] == ids[kv], "block_mask": blocks, "block_size": 128}
    unattn.attention(*tensors, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = unattn.attention(*tensors, **options)
    for length in (100, 700, 260):
        ids.copy_(torch.arange(700) // length), blocks.copy_(torch.rand(6, 6) < 0.7), graph.replay()
        assert_close(out, unattn.attention(*tensors, backend="math", **options))


def test_the_backward_pass_uses_the_forwards_numbers_and_tensors():
    tensors, state = qkv(grad=True), {"gain": 2.0, "table": torch.randn(150, device=DEVICE)}

    def attend():
        return unattn.attention(*tensors, score_mod=lambda s, b, h, q, kv: s * state["gain"] + state["table"][kv])

    right, out, overwritten = torch.autograd.grad(attend().sum(), tensors), attend(), attend()
    table = state["table"]
    state.update(gain=0.5, table=-table)
    assert_same(torch.autograd.grad(out.sum(), tensors), right)
    table.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        overwritten.sum().backward()


def test_new_lengths_tensors_and_lambdas_give_the_same_functions():
    def mods(tokens):
        ids = torch.arange(tokens, device=DEVICE)
        return problem_of(*qkv(tokens), mask_mod=lambda b, h, q, kv: ids[q] == ids[kv]).mods

    assert mods(20) is mods(31)


def test_a_causal_function_is_is_causal():
    tensors = qkv()
    assert problem_of(*tensors, mask_mod=lambda b, h, q, kv: q >= kv) == problem_of(*tensors, is_causal=True)


def test_a_capture_alone_gets_its_gradient_through_operations_on_the_whole_of_it():
    tensors, table = qkv(), torch.randn(3, 150, device=DEVICE, requires_grad=True)

    def bias(b, h, q, kv):
        return table.softmax(1)[h, kv] * 150 + table[1][q - kv]

    ours = results_of(lambda _: unattn.attention(*tensors, score_mod=lambda s, *at: s + bias(*at)), table)
    assert_same(ours, results_of(lambda _: on_dense_mask(*tensors, bias=bias), table))


def test_other_functions_run_on_math():
    tensors, rows = qkv(40, grad=True), torch.randn(2, 40, 5, device=DEVICE, requires_grad=True)
    chosen = torch.randint(40, (40, 9), device=DEVICE)

    def score_mod(score, b, h, q, kv):
        return score + torch.dot(rows[b, q], rows[b][kv]) * torch.atan((q - kv).float().sqrt())

    def bias(b, h, q, kv):
        visible = (chosen[q] == kv[..., None]).any(-1) & (q >= kv)
        return torch.where(visible, (rows[b, q] * rows[b, kv]).sum(-1) * (q - kv).abs().sqrt().atan(), -math.inf)

    options = {"score_mod": score_mod, "mask_mod": lambda b, h, q, kv: (chosen[q] == kv).any() & (q >= kv)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours, _ = (results_of(lambda *x: unattn.attention(*x[:3], **options), *tensors, rows) for _ in range(2))
    assert_same(ours, results_of(lambda *x: on_dense_mask(*x[:3], bias=bias), *tensors, rows))
    assert [" in score_mod" in str(each.message) for each in caught] == [True] * (DEVICE.type == "cuda")


class _Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: -grad)


BAD_CALLS = {
    "mask_mod.*torch.where, &": {"mask_mod": lambda b, h, q, kv: q >= kv and kv > 0},
    "score_mod.*`if`": {"score_mod": lambda s, b, h, q, kv: s if h else -s},
    "score_mod.*Python number": {"score_mod": lambda s, b, h, q, kv: s * [1, 2, 3][h]},
    "score_mod.*math's": {"score_mod": lambda s, b, h, q, kv: math.tanh(s)},
    "score_mod.*in place": {"score_mod": lambda s, b, h, q, kv: s.add_(1)},
    "score_mod.*autograd.Function": {"score_mod": lambda s, b, h, q, kv: _Reversed.apply(s)},
    "score_mod must return": {"score_mod": lambda s, b, h, q, kv: None},
    "score_mod must return a scalar": {"score_mod": lambda s, b, h, q, kv: s + torch.ones(4, device=DEVICE)},
    "mask_mod must return a bool": {"mask_mod": lambda b, h, q, kv: q - kv},
    "mask_mod must be a function": {"mask_mod": "causal"},
    "mask_mod.*must be an integer": {"mask_mod": lambda b, h, q, kv: torch.ones(9, device=DEVICE)[q / 2] > 0},
    "mask_mod indexes an empty": {"mask_mod": lambda b, h, q, kv: torch.ones(0, device=DEVICE)[q] > 0},
    "query's device": {"mask_mod": lambda b, h, q, kv: torch.ones(9, device="meta")[q] > 0},
    "block_size.*there is none": {"block_size": 64},
    "block_size must come with": {"block_mask": torch.ones(1, 1, dtype=torch.bool, device=DEVICE)},
    "block_size must be positive": {"block_mask": torch.ones(1, dtype=torch.bool, device=DEVICE), "block_size": 0},
    "block_mask must be a bool": {"block_mask": torch.ones(3, 3, device=DEVICE), "block_size": 64},
    "block_mask must broadcast": {"block_mask": torch.ones(2, 3, dtype=torch.bool, device=DEVICE), "block_size": 64},
    "made for 9 queries": {"block_mask": flex.create_block_mask(flex.noop_mask, 1, 1, 9, 9, DEVICE)},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_says_why(message):
    with pytest.raises((TypeError, ValueError), match=message):
        unattn.attention(*qkv(grad=True), **BAD_CALLS[message])


def test_a_block_masks_lists_are_part_of_its_meaning():
    def lists(*rows):
        padded = [[*row, *[7] * (3 - len(row))] for row in rows]
        return (torch.tensor([[x]], dtype=torch.int32, device=DEVICE) for x in (list(map(len, rows)), padded))

    def own(b, h, q, kv):
        return (q + kv) % 2 == 0

    def meant(b, h, q, kv):
        kinds = torch.tensor([[1, 0, 1], [2, 0, 0], [0, 1, 2]], device=DEVICE)[q // 64, kv // 64]
        return ((kinds == 2) | ((kinds == 1) & own(b, h, q, kv))) & (kv != 5)

    partial, full, tensors = lists([2, 0], [], [1]), lists([], [0], [2]), qkv()
    block_mask = flex.BlockMask.from_kv_blocks(*partial, *full, BLOCK_SIZE=64, mask_mod=own, seq_lengths=(150, 150))
    ours = unattn.attention(*tensors, block_mask=block_mask, mask_mod=lambda b, h, q, kv: kv != 5)
    assert_close(ours, on_dense_mask(*tensors, meant))


@pytest.mark.parametrize(
    "field, change, message",
    [("kv_indices", torch.Tensor.float, "int32 or int64"), ("full_kv_num_blocks", lambda x: x[..., 1:], "got shapes")],
)
def test_lists_that_do_not_fit_each_other_are_refused(field, change, message):
    block_mask = flex.create_block_mask(flex.noop_mask, 1, 1, 150, 150, DEVICE)
    setattr(block_mask, field, change(getattr(block_mask, field)))
    with pytest.raises((TypeError, ValueError), match=message):
        unattn.attention(*qkv(), block_mask=block_mask)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(3, 9, device=DEVICE))

    def forward(self, x, ids, blocks):
        def score_mod(score, b, h, q, kv):
            return torch.tanh(score).to(score.dtype) + self.table[h, abs(q - kv).clamp(max=8)]

        def mask_mod(b, h, q, kv):
            return ~(ids[q] != ids[kv]) | (kv == x.shape[1] - 1)

        return unattn.attention(x, x, x, score_mod=score_mod, mask_mod=mask_mod, block_mask=blocks, block_size=16)


def layer_results(run, layer, tokens):
    torch.manual_seed(tokens)
    x, ids = qkv(tokens, grad=True)[0], torch.randint(2, (tokens,), device=DEVICE)
    blocks = torch.rand(3, 3, device=DEVICE) < 0.7
    return results_of(lambda x, _: run(x, ids, blocks), x, layer.table)


@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor"])
def test_compiled_whole_with_changing_lengths(compiler):
    torch.compiler.reset()
    layer = Layer()
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    for tokens in (40, 45, 33):
        assert_same(layer_results(compiled, layer, tokens), layer_results(layer, layer, tokens))


def test_augmented_assignments_compile():
    def score_mod(score, b, h, q, kv):
        score += kv / 9
        score *= 2
        score -= q / 9
        score /= 3
        return score

    def mask_mod(b, h, q, kv):
        number = q + kv
        number **= 2
        number <<= 2
        number >>= 1
        number //= 3
        number %= 5
        number ^= 1
        visible = number > 1
        visible &= q >= kv
        visible |= kv == 0
        return visible

    def in_place(score, b, h, q, kv):
        score.mul_(2)
        return score

    torch.compiler.reset()
    tensors, compiled = qkv(20, grad=True), torch.compile(unattn.attention, fullgraph=True, backend="aot_eager")
    functions = {"score_mod": score_mod, "mask_mod": mask_mod}
    assert_same(results_of(compiled, *tensors, **functions), results_of(unattn.attention, *tensors, **functions))
    with pytest.raises(RuntimeError, match="cannot change a tensor in place"):
        compiled(*tensors, score_mod=in_place)


def test_a_graph_break_within_a_function():
    torch.compiler.reset()

    def mask_mod(b, h, q, kv):
        torch._dynamo.graph_break()
        return (kv == q // 2) | (kv == tensors[0].shape[1] - 1)

    tensors = qkv(20)
    compiled = torch.compile(lambda *x: unattn.attention(*x, mask_mod=mask_mod) + 1, backend="aot_eager", dynamic=True)
    assert_close(compiled(*tensors), on_dense_mask(*tensors, mask_mod) + 1)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_with_its_functions(strict):
    layer, file = Layer(), io.BytesIO()
    example = qkv(40)[0], torch.zeros(40, dtype=torch.int64, device=DEVICE), torch.ones(3, 3, device=DEVICE) > 0
    torch.export.save(torch.export.export(layer, example, strict=strict), file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    assert_same(layer_results(loaded, loaded, 40), layer_results(layer, layer, 40))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_with_computed_float8(is_compiled):
    torch.compiler.reset()
    tensors, table, fp8 = (
        qkv(grad=True, dtype=torch.bfloat16),
        torch.randn(150, device=DEVICE, requires_grad=True),
        unattn.Fp8("current"),
    )

    def attend(query, key, value, table, **options):
        return unattn.attention(query, key, value, score_mod=lambda s, b, h, q, kv: s + table[kv], **options)

    run = torch.compile(attend, fullgraph=True, backend="aot_eager") if is_compiled else attend
    for got, right in zip(results_of(run, *tensors, table, fp8=fp8), results_of(attend, *tensors, table), strict=True):
        assert (got - right).norm() < 0.15 * right.norm()
