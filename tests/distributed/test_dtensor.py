"""Calls on DTensors equal the call on whole tensors, and communicate only where they must."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import unattn
from tests.distributed.pool import groups
from tests.harness.call import Call
from tests.harness.case import Case
from tests.harness.functions import SCORE_MODS

BATCH, TOKENS, HEADS, ALL = Shard(0), Shard(1), Shard(2), Replicate()
PLAIN = Case(q_lens=(6,) * 4, heads=8, heads_kv=4, dim=4, dtype=torch.float64, causal=True, max_logit=True)
SCORES = PLAIN.but(
    sinks=True, alibi="bh", mask="float", mask_axes="hqk", mask_grad=True, q_form="padded", q_lens=(6, 2, 0, 5)
)
FUNCTIONS = PLAIN.but(score_mod="twice", capture_grad=True, mask_mod="prefix", block_size=(2, 2))
PACKED = SCORES.but(q_form="packed", mask_axes="bk")
PAGED = PLAIN.but(kv_lens=(9, 3, 20, 7), kv_form="paged", fp8="kv", descale="heads")
# The call, the placements of the query and of the key and value, and that of the result if nothing need be sent.
CASES = {
    "replicas": (SCORES, ALL, ALL, ALL),
    "batch": (SCORES, BATCH, BATCH, BATCH),
    "heads": (SCORES, HEADS, HEADS, HEADS),
    "one KV head": (SCORES.but(heads_kv=1), HEADS, ALL, HEADS),
    "a plain query": (PLAIN, None, HEADS, HEADS),
    "functions by batch": (FUNCTIONS, BATCH, BATCH, BATCH),
    "functions by heads": (FUNCTIONS, HEADS, HEADS, HEADS),
    "packed": (PACKED, HEADS, HEADS, HEADS),
    "paged": (PAGED, HEADS, None, HEADS),
    "paged by batch": (PAGED, BATCH, None, None),
    "uneven groups": (SCORES.but(heads=12, heads_kv=6), HEADS, HEADS, None),
    "uneven heads": (PLAIN.but(heads=6, heads_kv=3), HEADS, ALL, None),
    "uneven batch": (PLAIN.but(q_lens=(6,) * 5), BATCH, BATCH, None),
    "tokens": (SCORES, TOKENS, TOKENS, None),
    "mixed": (SCORES, BATCH, HEADS, None),
    "partial sums": (PLAIN, Partial(), HEADS, None),
}


@functools.cache
def mesh_of(*shape):
    if len(shape) > 1:
        return DeviceMesh("cpu", torch.arange(4).view(shape))
    return DeviceMesh.from_group(groups[shape[0]] or dist.group.WORLD, "cpu")


def spread(tensor, mesh, placements):
    if placements[0] is None:
        return tensor
    whole = DTensor.from_local(tensor.detach(), mesh, [ALL] * mesh.ndim)
    if placements[0].is_partial():
        return DTensor.from_local(tensor.detach() / mesh.size(), mesh, placements).requires_grad_(tensor.requires_grad)
    return whole.redistribute(mesh, placements).requires_grad_(tensor.requires_grad)


def gathered(tensors):
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]


def with_gradients(results, leaves, again=False):
    results = gathered(results)
    if not leaves:
        return results
    loss = results[0].sin().sum() + results[1].clamp(min=-9).cos().sum()
    grads = gathered(torch.autograd.grad(loss, leaves, create_graph=again))
    return results + grads + (gathered(torch.autograd.grad(grads[0].sin().sum(), leaves)) if again else [])


def compare(shape, case, q, kv, kept, wrap=lambda function: function, again=False):
    mesh, call = mesh_of(*shape), Call(case, "cpu")
    attend, leaves = functools.partial(unattn.attention, **call.kwargs), list(call.leaves().values())
    args = [spread(x, mesh, placements) for x, placements in zip(call.args, (q, kv, kv), strict=True)]
    if kept[0] is not None:
        with CommDebugMode() as communication, torch.no_grad():
            assert list(attend(*args)[0].placements) == kept
        assert communication.get_total_counts() == 0
    results = wrap(attend)(*args)
    assert all(isinstance(x, DTensor) for x in results)
    got = with_gradients(results, leaves and args + leaves[3:], again)
    torch.testing.assert_close(got, with_gradients(attend(*call.args), leaves, again), atol=1e-5, rtol=1e-5)


ON_FOUR = ("batch", "heads", "one KV head", "functions by heads", "uneven groups", "uneven batch", "tokens")


@pytest.mark.parametrize("ranks, name", [*((2, name) for name in CASES), *((4, name) for name in ON_FOUR)])
def test_placements(pool, ranks, name):
    case, *placements = CASES[name]
    pool.run(ranks, compare, (ranks,), case, *([x] for x in placements))


@pytest.mark.parametrize(
    "case, q, kv",
    [
        (SCORES, [BATCH, HEADS], [BATCH, HEADS]),
        (FUNCTIONS, [HEADS, BATCH], [HEADS, BATCH]),
        (FUNCTIONS.but(heads_kv=2), [HEADS, HEADS], [HEADS, ALL]),
        (SCORES, [ALL, BATCH], [ALL, BATCH]),
    ],
)
def test_a_mesh_of_two_axes(pool, case, q, kv):
    pool.run(4, compare, (2, 2), case, q, kv, q)


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def compiled_with_breaks(function):
    return torch.compile(function, backend="eager")


def test_compiled(pool):
    pool.run(2, compare, (2,), SCORES.but(lengths_as="cpu"), [BATCH], [BATCH], [BATCH], compiled)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older Dynamo may fail at this graph break, as 2.9 does")
def test_compiled_with_functions(pool):
    pool.run(2, compare, (2,), FUNCTIONS, [HEADS], [HEADS], [HEADS], compiled_with_breaks)


def second_derivative():
    is_refused = torch.__version__ < "2.13"
    for case, *placements in (CASES["one KV head"], CASES["mixed"]):
        with pytest.raises(RuntimeError, match=r"needs torch 2\.13") if is_refused else contextlib.nullcontext():
            compare((2,), case, *([x] for x in placements), again=True)


def test_a_second_derivative(pool):
    pool.run(2, second_derivative)


def transformed():
    x = spread(torch.randn(2, 4, 2, 4), mesh_of(2), [HEADS])
    with pytest.raises(RuntimeError):
        torch.func.jvp(lambda x: unattn.attention(x, x, x), (x,), (x,))
    with pytest.raises(RuntimeError):
        torch.func.grad(lambda x: unattn.attention(x, x, x).sum())(x)
    with pytest.raises(RuntimeError), forward_ad.dual_level():
        unattn.attention(forward_ad.make_dual(x, x), x, x)


def ring_tangent():
    context, x = unattn.ContextParallel(groups[2]), torch.randn(1, 4, 2, 4)
    with pytest.raises(RuntimeError, match=r"no forward-mode derivative|jvp"), forward_ad.dual_level():
        context.attention(forward_ad.make_dual(x, x), x, x)
    with pytest.raises(RuntimeError):
        torch.func.jvp(lambda q: context.attention(q, x, x), (x,), (x,))


def test_context_parallelism_refuses_a_tangent(pool):
    pool.run(2, ring_tangent)


def test_forward_mode_and_torch_func_are_errors(pool):
    pool.run(2, transformed)


def sharded_options():
    mesh, call = mesh_of(2), Call(SCORES.but(score_mod="relative", capture_grad=True), "cpu")
    leaves = list(call.leaves().values())

    def attend(query, key, value, mask, sinks, table):
        score_mod = functools.partial(SCORE_MODS["relative"], {"table": table})
        return unattn.attention(
            query, key, value, **call.kwargs | dict(attn_mask=mask, sinks=sinks, score_mod=score_mod)
        )

    placements = (HEADS, HEADS, HEADS, Shard(1), Shard(0), Shard(0))
    args = [spread(x, mesh, [placement]) for x, placement in zip(leaves, placements, strict=True)]
    torch.testing.assert_close(with_gradients(attend(*args), args), with_gradients(attend(*leaves), leaves))


def test_a_mask_sinks_and_a_capture_that_are_dtensors(pool):
    pool.run(2, sharded_options)


def dropped(placement):
    x = torch.randn(1, 8, 1, 4, generator=torch.Generator().manual_seed(0)).expand(2, 8, 2, 4)
    x = spread(x, mesh_of(2), [placement])
    torch.manual_seed(dist.get_rank() if placement == ALL else 0)
    return unattn.attention(x, x, x, dropout_p=0.5).to_local().tolist()


@pytest.mark.parametrize("placement", [ALL, BATCH, HEADS], ids=str)
def test_shards_draw_different_dropout_and_replicas_the_same(pool, placement):
    first, second = pool.run(2, dropped, placement)
    assert (first == second) == (placement == ALL)


def tensor_parallel_llama():
    import transformers

    unattn.integrations.transformers.register()
    sizes = dict(
        hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2
    )
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=64, initializer_range=0.2, attn_implementation="unattn", **sizes)
    model, mesh, tokens = transformers.LlamaForCausalLM(config), mesh_of(2), torch.randint(64, (2, 9))
    whole = copy.deepcopy(model)
    whole.set_attn_implementation("eager")
    plan = dict.fromkeys(("q_proj", "k_proj", "v_proj"), ColwiseParallel(use_local_output=False))
    layer = parallelize_module(model.model.layers[0].self_attn, mesh, plan | {"o_proj": RowwiseParallel()})
    model.model.rotary_emb.register_forward_hook(lambda _, __, out: tuple(distribute_tensor(x, mesh) for x in out))
    mask, seen = torch.arange(9) >= torch.tensor([[0], [3]]), []
    layer.o_proj.register_forward_pre_hook(lambda _, args: seen.append(args[0].placements), prepend=True)
    for each in (model, whole):
        each(tokens, mask.long(), use_cache=False).logits[mask].sin().sum().backward()
    assert seen == [(HEADS,)]
    torch.testing.assert_close(
        *(gathered(x.grad for x in each.parameters()) for each in (model, whole)), atol=1e-4, rtol=1e-4
    )


def test_a_tensor_parallel_transformers_model(pool):
    pytest.importorskip("transformers", reason="needs transformers")
    pool.run(2, tensor_parallel_llama)
