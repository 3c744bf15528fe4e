"""What `neighborhood_attention` does whichever backend runs: its checks, its routing, and tracing."""

import functools

import numpy
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import unattn
from tests.api.test_tracing import Compiler
from tests.conformance.test_neighborhood import GRIDS, check, make_qkv, problem_of
from tests.harness.checker import assert_close
from tests.harness.doubles import Double
from tests.harness.neighborhood_oracle import attend_neighborhood, visibility
from tests.harness.running import assert_same, results_of
from tests.harness.targets import DEVICE, DTYPE, ON_GPU, Target, built_in
from unattn.backends.math import Math
from unattn.backends.math.groups import tile_budget
from unattn.frontend.neighborhood import neighborhood_attention
from unattn.problem import Axis, Inputs

IMAGE = torch.zeros(2, 6, 8, 4, 16)


def layer(query, key, value):
    return neighborhood_attention(
        query, key, value, (3, -1, 4), (1, 1, 2), is_causal=(True, False, False), return_lse=True
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": None}, TypeError, "query must be a torch.Tensor, got NoneType"),
        ({"query": IMAGE[0, 0]}, ValueError, r"query must be \[B, \*grid, H, D\].*\(8, 4, 16\)"),
        ({"query": IMAGE[None, None]}, ValueError, "1 to 3 grid axes"),
        ({"key": IMAGE.transpose(1, 2)}, ValueError, r"key must have query's batch and grid, \(2, 6, 8\)"),
        ({"key": IMAGE.flatten(1, 2)}, ValueError, "key must have query's batch and grid"),
        ({"value": IMAGE[:1]}, ValueError, "value must have query's batch and grid"),
        ({"key": IMAGE[..., :8]}, ValueError, "same positive head dim, got 16 and 8"),
        ({"value": IMAGE[..., :2, :]}, ValueError, "value must have key's shape"),
        ({"query": IMAGE[..., :3, :]}, ValueError, "multiple of key's, got 3 and 4"),
        ({"key": IMAGE.to("meta")}, ValueError, "key must be on the query's device"),
        ({"key": IMAGE.half()}, TypeError, "must share one of"),
        ({"key": IMAGE.to(torch.float8_e4m3fn)}, TypeError, "key must be float16.*got torch.float8_e4m3fn"),
        ({"window_size": 0}, ValueError, "window_size must be positive, or -1.*got 0"),
        ({"window_size": (3, -2)}, ValueError, "got -2 on grid axis 1"),
        ({"window_size": 7}, ValueError, r"grid axis 0, 6, got 7 \* 1"),
        ({"window_size": (3, 3, 3)}, ValueError, "one for each of the 2 grid axes"),
        ({"window_size": None}, TypeError, "window_size must be an integer.*None"),
        ({"window_size": (3, 3.0)}, TypeError, "window_size must be an integer"),
        ({"stride": True}, TypeError, "stride must be an integer"),
        ({"stride": 0}, ValueError, "stride and dilation must be positive, got 0 and 1"),
        ({"stride": (1, 4)}, ValueError, "stride must be at most window_size, 3, got 4"),
        ({"dilation": -1}, ValueError, "stride and dilation must be positive, got 1 and -1"),
        ({"dilation": (2, 3)}, ValueError, r"grid axis 1, 8, got 3 \* 3"),
        ({"window_size": -1, "dilation": 2}, ValueError, r"got 6 \* 2"),
        ({"is_causal": "yes"}, TypeError, "is_causal must be True or False"),
        ({"is_causal": [True]}, ValueError, "is_causal must be one value"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"return_lse": 2}, TypeError, "return_lse must be True or False"),
        ({"backend": "nope"}, ValueError, "backend must be one of"),
        ({"backend": "sdpa"}, unattn.UnsupportedError, "does not support neighborhood attention"),
        ({"backend_kwargs": {"tile": 8}}, ValueError, "belong to one backend"),
        ({"backend": "math", "backend_kwargs": {"tile": 8}}, unattn.UnsupportedError, "not 'tile'"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        neighborhood_attention(**{"query": IMAGE, "key": IMAGE, "value": IMAGE, "window_size": 3} | changes)


def test_the_normal_form():
    problem = problem_of(*make_qkv((6, 1, 8)), [numpy.int64(3), 1, -1], (2, 1, 4), (2, 1, 1), True)
    assert problem.neighborhood == (Axis(6, 3, 2, 2, True), Axis(8, 8, 1, 1, True))
    assert (problem.q.tokens, problem.kv.tokens, problem.features) == (48, 48, {"neighborhood"})


@pytest.mark.parametrize(
    ("grid", "args", "features"),
    [
        ((4, 5, 3), [-1], set()),
        ((4, 5), [(4, 5), 2], set()),
        ((1,), [1], set()),
        ((20,), [-1, 3, 1, True], {"causal"}),
        ((20,), [6, 1, 1, True], {"window"}),
        ((1, 20), [(1, 6), 1, 1, True], {"window"}),
    ],
)
def test_plain_attention_reaches_the_plain_kernels(grid, args, features):
    qkv = make_qkv(grid)
    assert problem_of(*qkv, *args).features == features
    assert_close(neighborhood_attention(*qkv, *args), attend_neighborhood(*qkv, *args)[0])


@pytest.mark.parametrize("name", ["everything", "causal-strides", "a-short-line-ends-a-box-early", "image"])
def test_explain_shows_the_windows(name):
    grid, *args = GRIDS[name]
    explanation = unattn.explain(neighborhood_attention, *make_qkv(grid), *args, backend="math")
    assert explanation.backend == explanation.backward_backend == "math"
    assert "neighborhood" in str(explanation)
    _, shares = explanation.mask()._survey(256, 256)
    assert torch.equal(shares.cpu().bool(), visibility(grid, *args))


def test_rewrites_bring_a_neighborhood_within_a_backends_reach(unchecked):
    double = Double(features=["neighborhood", "deterministic"], head_dim_multiple=8)
    with built_in([double, Math()]):
        check(Target("auto"), make_qkv((5, 6), heads=4, heads_kv=2, dim=12, dim_v=5), 3, scale=-0.2)
    assert double.passes == ["forward", "backward", "backward"]


@pytest.mark.parametrize(("batch", "grid"), [(0, (4, 3, 5)), (2, (4, 0, 5))])
def test_empty_input(batch, grid):
    qkv = make_qkv(grid, batch=batch, dim_v=8)
    shapes = [(batch, *grid, 1, 8), (batch, *grid, 1, 1), *(x.shape for x in qkv)]
    assert [x.shape for x in results_of(layer, *qkv)] == shapes


def test_autocast():
    qkv = make_qkv((4, 3, 5), dtype=torch.float32)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out, lse = layer(*qkv)
    assert_same([out, lse], layer(*(x.bfloat16() for x in qkv)))


def test_math_makes_no_tensor_quadratic_in_the_tokens():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            self.elements = max(self.elements, *(x.numel() for x in tree_leaves([result]) if torch.is_tensor(x)), 0)
            return result

    qkv = [x.detach() for x in make_qkv((128, 128) if ON_GPU else (48, 48), dim=8)]
    problem, inputs = problem_of(*qkv, 5), Inputs(*(x.flatten(1, 2) for x in qkv))
    with Largest() as largest:
        outputs = Math().forward(problem, inputs)
        Math().backward(problem, inputs, outputs, outputs.out, None)
    assert qkv[0].numel() <= largest.elements <= tile_budget(DEVICE) < problem.q.tokens**2 / 8


@pytest.mark.parametrize("dynamic", [None, True])
def test_new_grids_do_not_recompile(dynamic):
    torch.compiler.reset()
    compiler = Compiler()
    compiled = torch.compile(layer, backend=compiler, fullgraph=True, dynamic=dynamic)
    for grid in [(5, 7, 6), (4, 3, 9), (3, 2, 4), (8, 4, 5)]:
        qkv = make_qkv(grid, batch=2, heads=2, heads_kv=1)
        with torch.fx.experimental._config.patch(use_duck_shape=False):
            assert_same(results_of(compiled, *qkv), results_of(layer, *qkv))
    assert compiler.graphs == (1 if dynamic else 2)


def test_a_window_computed_from_a_dynamic_shape():
    def halves(query):
        return neighborhood_attention(query, query, query, query.shape[1] // 2)

    torch.compiler.reset()
    compiler = Compiler()
    compiled = torch.compile(halves, backend=compiler, fullgraph=True, dynamic=True)
    for length in (10, 17, 40):
        query = make_qkv((length,))[0]
        assert_close(compiled(query), attend_neighborhood(query, query, query, length // 2)[0])
    assert compiler.graphs == 1


def test_export_with_a_dynamic_grid():
    module = type("Layer", (torch.nn.Module,), {"forward": lambda self, query, key, value: layer(query, key, value)})
    sizes = {1: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(module(), tuple(make_qkv((4, 3, 5))), dynamic_shapes=[sizes] * 3).module()
    qkv = make_qkv((6, 3, 9))
    assert_same(results_of(exported, *qkv), results_of(layer, *qkv))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    qkv = make_qkv((4, 3, 5))
    recomputed = functools.partial(checkpoint, layer, use_reentrant=reentrant)
    assert_same(results_of(recomputed, *qkv), results_of(layer, *qkv))


def test_meta_tensors_give_shapes():
    out, lse = layer(*(torch.empty(2, 4, 3, 5, 2, dim, device="meta", dtype=DTYPE) for dim in (16, 16, 8)))
    assert (out.shape, lse.shape) == ((2, 4, 3, 5, 2, 8), (2, 4, 3, 5, 2, 1))
