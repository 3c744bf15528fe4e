"""torch.compile, torch.export, and the other ways in which a call is traced."""

import inspect

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import unattn
from tests.harness.call import Call
from tests.harness.running import DENSE, FORMS, PACKED, PADDED, PAGED, assert_same, bind, results_of
from tests.harness.targets import DEVICE
from unattn.frontend.call import read_named_call
from unattn.ops.schema import to_arguments

LENGTHS = (17, 130, 64, 33, 257, 5, 128, 90, 200, 47)
RICH = PADDED.but(
    mask="float", mask_grad=True, sinks=True, alibi="h", softcap=4.0, window=(70, 0), max_logit=True, scale=0.1
)
CASES = FORMS | {
    "rich": RICH,
    "bhsd": DENSE.but(layout="bhsd", lse=False),
    "thd": PACKED.but(layout="thd", q_form="counted", lengths_as="device"),
    "host-lengths": PACKED.but(q_form="gapped", lengths_as="cpu"),
    "fp8": PAGED.but(fp8="kv", descale="scalar"),
    "no-keys": DENSE.but(kv_lens=(0, 0)),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Compiler:
    """Counts the graphs, and traces their backward too."""

    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def attend(query, key, value, *learned, **kwargs):
    """`learned` are tensors in `kwargs` whose gradients are to be compared too."""
    return unattn.attention(query, key, value, **kwargs)


def run(function, call, **kwargs):
    return results_of(function, *call.args, *list(call.leaves().values())[3:], **call.kwargs, **kwargs)


@pytest.mark.parametrize("form", ["dense", "packed"])
def test_ten_lengths_compile_at_most_twice(target, backend, form):
    target.require(FORMS[form])
    compiler = Compiler()
    compiled = torch.compile(attend, backend=compiler, fullgraph=True)
    for index, length in enumerate(LENGTHS):
        lengths = (length,) * 2 if form == "dense" else (length, 3 + index, *[7] * index)
        call = Call(FORMS[form].but(q_lens=lengths), DEVICE)
        assert_same(run(compiled, call, backend=backend), run(attend, call, backend=backend))
    assert 1 <= compiler.graphs <= 2


@pytest.mark.parametrize("name", ["dense", "packed", "rich", "paged"])
def test_auto_with_dynamic_shapes(name):
    compiler = Compiler()
    compiled = torch.compile(attend, backend=compiler, fullgraph=True, dynamic=True)
    for length in LENGTHS:
        case = CASES[name]
        lengths = {"q_lens": (length,) * 2} if name == "dense" else {"q_lens": (length, 11, 6)}
        call = Call(case.but(kv_lens=(length, 11, 6)) if name == "paged" else case.but(**lengths), DEVICE)
        # Otherwise torch assumes that two sizes which happen to be equal always are.
        with torch.fx.experimental._config.patch(use_duck_shape=False):
            assert_same(run(compiled, call), run(attend, call))
    assert 1 <= compiler.graphs <= 2


@pytest.mark.parametrize("name", CASES)
def test_auto_compiles_as_one_graph(name):
    call = Call(CASES[name], DEVICE)
    assert_same(run(torch.compile(attend, backend="aot_eager", fullgraph=True), call), run(attend, call))


def test_auto_under_inductor():
    def layer(query, key, value):
        out, lse = unattn.attention(query * 2, key, value, True, return_lse=True, layout="bhsd")
        return out + 1, lse * 2

    call = Call(DENSE.but(layout="bhsd"), DEVICE)
    assert_same(results_of(torch.compile(layer, fullgraph=True), *call.args), results_of(layer, *call.args))


def test_options_computed_from_dynamic_shapes():
    def layer(query, key, value):
        length = query.shape[1]
        options = {"scale": query.shape[3] ** -0.5, "window_size": (length // 2, 0), "max_seqlen_Q": length}
        return unattn.attention(query, key, value, length > 1, unattn.CausalType.BottomRight, **options)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in LENGTHS[:4]:
        call = Call(DENSE.but(q_lens=(length,) * 2), DEVICE)
        with torch._dynamo.config.patch(error_on_recompile=length != LENGTHS[0]):
            assert_same(results_of(compiled, *call.args), results_of(layer, *call.args))


def test_two_compiled_calls_draw_two_dropout_masks():
    def twice(*qkv):
        return tuple(unattn.attention(*qkv, dropout_p=0.5) for _ in range(2))

    call, results = Call(DENSE, DEVICE), []
    for function in (torch.compile(twice, backend="aot_eager", fullgraph=True), twice):
        torch.manual_seed(0)
        results.append(results_of(function, *call.args))
    assert_same(*results)
    assert not torch.equal(*results[0][:2])


def test_a_compiled_call_follows_use_backend():
    call = Call(DENSE.but(grad=False), DEVICE)
    names = []

    def record(graph, inputs):
        names.extend(arg for node in graph.graph.nodes for arg in node.args if arg in ("auto", "math"))
        return graph

    compiled = torch.compile(attend, backend=record, fullgraph=True)
    run(compiled, call)
    with unattn.use_backend("math"):
        run(compiled, call)

    def choosing(*args, **kwargs):
        with unattn.use_backend("math"):
            first = attend(*args, **kwargs)
        return *first, *attend(*args, **kwargs)

    run(torch.compile(choosing, backend=record, fullgraph=True), call)
    assert names == ["auto", "math", "math", "auto"]


def test_a_compiled_call_validates_lengths_on_the_host():
    call = Call(PACKED.but(lengths_as="cpu"), DEVICE)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match="max_seqlen_Q must be at least the longest length, 140, got 128"):
        run(compiled, call, max_seqlen_Q=128)


class Packed(torch.nn.Module):
    def forward(self, query, key, value, offsets):
        return unattn.attention(query, key, value, True, cumulative_seqlen_Q=offsets, return_lse=True)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_other_lengths_and_has_gradients(strict, tmp_path):
    example, other = Call(PACKED.but(grad=False), DEVICE), Call(PACKED.but(q_lens=(7, 200, 0, 31, 5)), DEVICE)
    shapes = (*[{1: torch.export.Dim("tokens")}] * 3, {0: torch.export.Dim("offsets", min=3)})
    args = (*example.args, example.kwargs["cumulative_seqlen_Q"])
    torch.export.save(torch.export.export(Packed(), args, dynamic_shapes=shapes, strict=strict), tmp_path / "a.pt2")
    program = torch.export.load(tmp_path / "a.pt2")
    assert torch.ops.unattn.attention.default in [node.target for node in program.graph.nodes]
    args = (*other.args, other.kwargs["cumulative_seqlen_Q"])
    assert_same(results_of(program.module(), *args), results_of(Packed(), *args))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_op(pre_dispatch):
    example, other = (Call(DENSE.but(grad=False, seed=seed), DEVICE) for seed in (0, 1))
    function = bind(example)
    function(*example.args)  # an eager call first, whose plan must not be reused
    graph = make_fx(lambda q, k, v: function(q, k, v), pre_dispatch=pre_dispatch)(*example.args)
    assert_same(graph(*other.args), function(*other.args))


@pytest.mark.parametrize("name", ["dense", "packed", "rich", "paged"])
def test_opcheck(name):
    call = Call(CASES[name], DEVICE, wild_padding=False)
    bound = inspect.signature(unattn.attention).bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    inputs, options, _ = read_named_call(bound.arguments)
    arguments = to_arguments(inputs, options)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    outcomes = torch.library.opcheck(torch.ops.unattn.attention.default, arguments, test_utils=checks)
    if options.backward:
        arguments = [x.detach() if isinstance(x, torch.Tensor) else x for x in arguments]
        out, lse, _, state = torch.ops.unattn.attention.default(*arguments)
        args = (torch.ones_like(out), torch.ones_like(lse), out, lse, state, *arguments)
        outcomes |= torch.library.opcheck(torch.ops.unattn.attention_backward.default, args, test_utils=checks[::2])
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("kind", ["fake", "meta"])
@pytest.mark.parametrize("name", ["bhsd", "thd", "rich", "fp8"])
def test_tensors_without_data_give_the_real_shapes(name, kind):
    call, mode = Call(CASES[name], DEVICE), FakeTensorMode()

    def strip(x):
        if not isinstance(x, torch.Tensor):
            return x
        return mode.from_tensor(x) if kind == "fake" else x.detach().to("meta").requires_grad_(x.requires_grad)

    real = results_of(unattn.attention, *call.args, **call.kwargs)
    args, kwargs = [*map(strip, call.args)], {name: strip(x) for name, x in call.kwargs.items()}
    with mode if kind == "fake" else torch.enable_grad():
        traced = results_of(unattn.attention, *args, **kwargs)
    assert [(x.shape, x.dtype) for x in traced] == [(x.shape, x.dtype) for x in real]
    assert traced[0].stride() == real[0].stride()
