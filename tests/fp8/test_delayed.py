"""Delayed scaling's history: when it moves, how it is saved, and what checkpointing does to it."""

import copy
import functools
import io

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import unattn
from tests.fp8.formats import E4M3, E5M2, rounded_whole
from tests.harness.targets import DEVICE
from unattn.fp8 import delayed


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fp8 = unattn.Fp8("delayed", backward=True)

    def forward(self, x):
        return unattn.attention(x / 8, x.flip(1), x.roll(1, 3), True, backend="math", fp8=self.fp8).square()


def draw(size=1.0):
    return (torch.randn(1, 12, 2, 16, device=DEVICE) * size).bfloat16().requires_grad_()


def calls_in(history):
    return history.any(1).sum().item()


def assert_equal(got, right):
    torch.testing.assert_close(got, right, rtol=0, atol=0)


def test_a_call_is_scaled_by_the_largest_before_it_and_saturates():
    fp8, small, large = unattn.Fp8("delayed"), draw(), draw(8)
    for x, like in [(small, small), (large, small), (large, large), (draw(2.0**-12), large)]:
        out = unattn.attention(x, x, x, backend="math", fp8=fp8)
        exact = rounded_whole(x, E4M3, like=like)
        right = unattn.attention(exact, exact, exact, backend="math")
        assert_equal(out, right)


def test_a_gradient_may_grow_64_times_before_it_saturates():
    fp8, x = unattn.Fp8("delayed", True), draw()
    exact = rounded_whole(x, E4M3).requires_grad_()
    first, second, third = (draw(size).detach() for size in (1, 32, 2.0**14))
    for grad_out, like in [(first, first), (second, first), (third, second), (first, third)]:
        got = torch.autograd.grad(unattn.attention(x, x, x, backend="math", fp8=fp8), x, grad_out)
        right = unattn.attention(exact, exact, exact, backend="math")
        assert_equal(got, torch.autograd.grad(right, exact, rounded_whole(grad_out, E5M2, like=like * 64)))


def test_a_functional_call_moves_the_histories_that_it_is_given():
    layer = Layer().to(DEVICE)
    given = {name: history.clone() for name, history in layer.named_buffers()}
    torch.func.functional_call(layer, given, draw()).sum().backward()
    assert [calls_in(history) for history in given.values()] == [1, 1]
    assert [calls_in(history) for history in layer.buffers()] == [0, 0]


def test_a_spike_is_forgotten_when_it_leaves_the_history(monkeypatch):
    monkeypatch.setattr(delayed, "CALLS", 4)
    fp8, x = unattn.Fp8("delayed"), draw().detach()[:, :1]
    right = unattn.attention(x, x, x, fp8=unattn.Fp8())
    unattn.attention(x, x, x * 2.0**30, fp8=fp8)
    outs = [unattn.attention(x, x, x, fp8=fp8) for _ in range(5)]
    assert not outs[-2].any() and torch.equal(outs[-1], right)


def test_the_history_moves_in_training_mode_only():
    layer = Layer()
    with torch.inference_mode():
        layer(draw())
    with torch.no_grad():
        layer(draw())
    layer(draw()).sum().backward()
    assert (calls_in(layer.fp8.history), calls_in(layer.fp8.gradient_history)) == (3, 1)
    before, x = copy.deepcopy(layer), draw(8)
    out = layer.eval()(x)
    out.sum().backward()
    assert_equal(layer.state_dict(), before.state_dict())
    assert_equal(out, before(x))


def test_the_state_survives_casts_saving_and_the_meta_device():
    layer, x = Layer(), draw(8)
    layer(draw()).sum().backward()
    state, file = copy.deepcopy(layer.state_dict()), io.BytesIO()
    assert list(state) == ["fp8.history", "fp8.gradient_history"] and all(each.any() for each in state.values())
    torch.save(layer.half().bfloat16().to(DEVICE, torch.float64).state_dict(), file)
    assert_equal(layer.state_dict(), state)

    with torch.device("meta"):
        assigned, emptied = Layer(), Layer()
    emptied.to_empty(device=DEVICE).fp8.reset_parameters()
    assert not any(each.any() for each in emptied.state_dict().values())
    right = layer(x)
    assert not torch.equal(Layer()(x), right)
    for restored in (Layer(), assigned, emptied):
        file.seek(0)
        restored.load_state_dict(torch.load(file), assign=restored is assigned)
        assert_equal(restored(x), right)


def test_the_other_recipes_have_no_state():
    assert unattn.Fp8().state_dict() == unattn.Fp8("mxfp8").state_dict() == {}


def selective(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)


def nested(function, x):
    return checkpoint(lambda y: checkpoint(function, y, use_reentrant=False).clone(), x, use_reentrant=True)


CHECKPOINTS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False),
    "nested": nested,
    "save-attention": selective([torch.ops.unattn.attention_fp8.default]),
    "save-nothing": selective(lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE),
}


def train(run, layer, repeats_an_input=True):
    """The inputs grow, so that every call has other scales than the one before, and saturates."""
    torch.manual_seed(0)
    xs = [draw(3.0**step) for step in range(7)]
    if repeats_an_input:
        xs[2] = xs[1].detach().requires_grad_()
    outs = [run(layer, xs[0])]
    outs[0].sum().backward()
    # Two calls before one backward, with another between that gets none.
    outs += [run(layer, xs[1]), run(layer, xs[2])]
    with torch.no_grad():
        layer(xs[2] * 5)
    (outs[1].sum() + 300 * outs[2].sum()).backward()
    # As in a pipeline, where a later forward comes before an earlier backward.
    outs += [run(layer, xs[3]), run(layer, xs[4])]
    outs[3].sum().backward()
    outs.append(run(layer, xs[5]))
    outs[4].sum().backward()
    outs[5].sum().backward()
    # Two calls within one region.
    outs.append(run(lambda x: layer(layer(x) / 16), xs[6]))
    outs[6].sum().backward()
    return outs, [x.grad for x in xs if x.grad is not None], layer.state_dict()


def plainly(function, x):
    return function(x)


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing_changes_nothing(kind):
    got, right = train(CHECKPOINTS[kind], Layer().to(DEVICE)), train(plainly, Layer())
    assert_equal(got, right)
    assert [calls_in(history) for history in got[2].values()] == [9, 8]
    assert all(grad.any() for grad in got[1])


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_without_the_generators_state(use_reentrant):
    run = functools.partial(checkpoint, use_reentrant=use_reentrant, preserve_rng_state=False)
    assert_equal(train(run, Layer(), repeats_an_input=False), train(plainly, Layer(), repeats_an_input=False))


@pytest.mark.parametrize("where", ["alone", "checkpoint-inside", "checkpoint-outside"])
def test_compiling_changes_nothing(where):
    torch.compiler.reset()
    run = CHECKPOINTS["non-reentrant"] if where == "checkpoint-inside" else plainly
    compiled = torch.compile(lambda function, x: run(function, x), backend="aot_eager", fullgraph=True)

    def outside(function, x):
        return checkpoint(compiled, function, x, use_reentrant=False)

    got = train(outside if where == "checkpoint-outside" else compiled, Layer().to(DEVICE))
    assert_equal(got, train(plainly, Layer()))
