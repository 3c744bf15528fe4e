"""Files from `torch.onnx.export` give in onnxruntime what the call gives."""

import pytest
import torch

import unattn
from tests.harness.call import Call
from tests.harness.case import Case

onnxruntime = pytest.importorskip("onnxruntime", reason="needs onnxruntime")
pytest.importorskip("onnxscript", reason="torch.onnx.export needs onnxscript")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

PLAIN = Case(q_lens=(6, 6), heads=4, heads_kv=2, dim=8, dim_v=4, slack=2, grad=False, lse=False, lengths_as="cpu")
RAGGED = PLAIN.but(q_lens=(4, 0, 6), kv_lens=(7, 3, 2), q_form="padded", kv_form="padded")
AS_ATTENTION = {
    "causal": PLAIN.but(causal=True, layout="bhsd", scale=0.5),
    "padded": RAGGED.but(causal=True, mask="float", alibi="bh"),
    "gapped": RAGGED.but(q_form="gapped", kv_form="counted", window=(2, 1), align="top_left", mask="bool"),
    "paged": RAGGED.but(q_form="packed", kv_form="paged", page_size=2, layout="thd", mask_mod="prefix"),
    "indices": RAGGED.but(q_form="packed", key_indices=9, indices_by_head=True, causal=True),
}
AS_FORMULA = {
    "sinks": RAGGED.but(q_form="packed", causal=True, sinks=True, softcap=1.0, lse=True, max_logit=True),
    "functions": PLAIN.but(score_mod="relative", block_size=(2, 3), lse=True, scale=-0.3, alibi="h"),
}


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, args):
        return self.function(*args)


def export(function, args, path, opset=23, **options):
    """The operators in the file, and a function that runs it."""
    program = torch.onnx.export(
        Module(function).eval(), (args,), dynamo=True, opset_version=opset, verbose=False, **options
    )
    program.save(path / "a.onnx")
    session = onnxruntime.InferenceSession(path / "a.onnx", providers=["CPUExecutionProvider"])

    def run(*args):
        given = {each.name: x.numpy() for each, x in zip(session.get_inputs(), args, strict=True)}
        return tuple(map(torch.from_numpy, session.run(None, given)))

    return {node.op_type for node in program.model.graph}, run


def assert_same(got, expected):
    torch.testing.assert_close(got, expected if isinstance(expected, tuple) else (expected,))


@pytest.mark.parametrize("name", [*AS_ATTENTION, *AS_FORMULA])
def test_options(name, tmp_path):
    case = (AS_ATTENTION | AS_FORMULA)[name]
    example, other = Call(case, "cpu"), Call(case.but(seed=1, q_lens=case.q_lens[::-1]), "cpu")
    names = [name for name, x in example.kwargs.items() if isinstance(x, torch.Tensor)]

    def function(*args):
        return unattn.attention(*args[:3], **example.kwargs | dict(zip(names, args[3:], strict=True)))

    example_args, args = ((*call.args, *(call.kwargs[name] for name in names)) for call in (example, other))
    operators, run = export(function, example_args, tmp_path)
    assert ("Attention" in operators) == (name in AS_ATTENTION)
    assert_same(run(*args), function(*args))


def test_dynamic_lengths(tmp_path):
    def function(query, cache, lengths):
        return unattn.attention(query, cache, cache, True, "bottom_right", seqlens_KV=lengths)

    def draw(batch, queries, keys):
        return torch.randn(batch, queries, 4, 8), torch.randn(batch, keys, 2, 8), torch.randint(keys, (batch,))

    both = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    _, run = export(function, draw(2, 3, 5), tmp_path, dynamic_shapes=((both, both, {0: both[0]}),))
    for args in (draw(3, 1, 9), draw(4, 7, 6)):
        assert_same(run(*args), function(*args))


def test_a_neighborhood_in_an_opset_without_attention(tmp_path):
    def function(x):
        return unattn.neighborhood_attention(x, x, x, (3, 2), stride=(2, 1), dilation=(1, 2), is_causal=(False, True))

    x = torch.randn(2, 5, 6, 2, 8)
    assert_same(export(function, (x,), tmp_path, opset=18)[1](x), function(x))


def test_dropout_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="cannot be exported to ONNX with dropout"):
        export(lambda x: unattn.attention(x, x, x, dropout_p=0.5), (torch.randn(1, 4, 2, 8),), tmp_path)
