"""An argument that is left out of one of the places that must know it fails here."""

import inspect

import pytest
import torch

import unattn
from tests.harness.doubles import Double
from tests.harness.targets import built_in, forget_plans
from unattn.arguments import table
from unattn.backends import Hopper, Math, Triton
from unattn.frontend import call_cache
from unattn.frontend.call import read_named_call
from unattn.frontend.keywords import Keywords
from unattn.kernels.cuda.sm90.params import ADDRESS_WORDS
from unattn.ops import schema
from unattn.ops.normalise import describe
from unattn.problem import DIFFERENTIABLE, FEATURES, Gradients, Inputs, Problem

SIGNATURE = inspect.signature(unattn.attention)
QUERY, KEY = torch.randn(1, 8, 8, 4), torch.randn(1, 12, 8, 4)
BASE = {"query": QUERY, "key": KEY, "value": KEY, "causal_type": "top_left", "window_size": (5, 5), "backend": "double"}
LENGTHS = {"seqlens_Q": torch.tensor([7]), "seqlens_KV": torch.tensor([9])}
FLOAT8 = {"key": KEY.to(torch.float8_e4m3fn), "value": KEY.to(torch.float8_e4m3fn)}
BLOCKS = torch.eye(2, dtype=torch.bool)
# For each argument: another value, and what else the call needs for that to matter.
CHANGES = {
    "query": (QUERY[:, :7], {}),
    "key": (FLOAT8["key"].to(torch.float8_e5m2), FLOAT8),
    "value": (KEY[..., :2], {}),
    "is_causal": (True, {}),
    "causal_type": ("bottom_right", {}),
    "seqlens_Q": ([7], {"seqlens_KV": [9]}),
    "seqlens_KV": ([9], {}),
    "return_lse": (True, {}),
    "backend": ("math", {}),
    "scale": (0.3, {}),
    "layout": ("bhsd", {"key": QUERY, "value": QUERY, "query": QUERY.repeat(1, 2, 1, 1)}),
    "cumulative_seqlen_Q": ([0, 5], {"seqlens_KV": [9]}),
    "cumulative_seqlen_KV": ([0, 5], {}),
    "max_seqlen_Q": (7, LENGTHS),
    "max_seqlen_KV": (9, LENGTHS),
    "page_table": (torch.zeros(1, 1, dtype=torch.int32), {"seqlens_KV": [9], "window_size": None}),
    "window_size": ((2, 5), {}),
    "attn_mask": (torch.zeros(8, 12), {}),
    "alibi_slopes": (torch.ones(8), {}),
    "softcap": (2.0, {}),
    "sinks": (torch.ones(8), {}),
    "dropout_p": (0.5, {}),
    "descale": ((None, 2.0, None), FLOAT8),
    "return_max_logit": (True, {}),
    "deterministic": (True, {}),
    "backend_kwargs": ({"x": 1}, {}),
    "score_mod": (lambda score, b, h, q, kv: -score, {}),
    "mask_mod": (lambda b, h, q, kv: kv != 3, {}),
    "block_mask": (BLOCKS[:, :1], {"block_mask": BLOCKS, "block_size": 7}),
    "shared_prefix": (3, {"page_table": torch.zeros(1, 1, dtype=torch.int32), "seqlens_KV": [9], "window_size": None}),
    "batch_invariant": (True, {}),
    "key_indices": (torch.zeros(1, 8, 1, 1, dtype=torch.int32), {}),
    "block_size": (6, {"block_mask": BLOCKS, "block_size": 7}),
}


def test_every_parameter_is_declared_in_order():
    assert [argument.name for argument in table.ARGUMENTS] == list(SIGNATURE.parameters)
    assert set(CHANGES) == set(SIGNATURE.parameters) - {"fp8", "out"}  # which reach neither the op nor a backend


def test_the_overloads_have_every_keyword():
    keywords = {name: x.annotation for name, x in SIGNATURE.parameters.items() if x.kind is x.KEYWORD_ONLY}
    assert Keywords.__annotations__ == {name: keywords[name] for name in keywords.keys() - {"fp8", "return_max_logit"}}


def test_every_tensor_is_declared_and_every_field_is_in_the_schema():
    assert set(table.FIELDS) == set(Inputs._fields) == {*ADDRESS_WORDS, "seed", "key_indices", "captures"}
    assert [Inputs._fields[index] for index in DIFFERENTIABLE] == list(Gradients._fields)
    assert sorted(schema.NAMES) == sorted([*Inputs._fields, *table.Options._fields])


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_argument_reaches_the_backend_and_never_shares_a_cached_call(name, monkeypatch):
    seen = []

    class Recorder(Double):
        def forward(self, problem, inputs):
            tensors = (*inputs[3:-3], inputs.key_indices, *(inputs.captures or ()))
            seen.append((problem, [None if x is None else x.float().flatten().tolist() for x in tensors]))
            return super().forward(problem, inputs)

    value, context = CHANGES[name]
    before, after = BASE | context, BASE | context | {name: value}
    with built_in([Recorder(features=table.ALL_FEATURES, keywords=["x"]), Math()]):
        unattn.attention(**after)
        alone, seen[:] = seen[:], []
        forget_plans()
        for _ in range(3):
            unattn.attention(**before)
        other, seen[:] = seen[-1:], []
        unattn.attention(**after)
    assert seen == alone
    assert seen != other or name.startswith("max_seqlen")  # which a CPU, where lengths are always read, only checks


@pytest.mark.parametrize("name", CHANGES)
def test_explain_and_the_ops_read_an_argument_as_attention_does(name, monkeypatch):
    value, context = CHANGES[name]
    bound, calls = SIGNATURE.bind(**BASE | context | {name: value}), []
    monkeypatch.setattr(call_cache, "run_call", lambda call, **_: calls.append(call))
    forget_plans()
    unattn.attention(**bound.arguments)
    bound.apply_defaults()
    named = read_named_call(bound.arguments)
    assert named[1:] == calls[0][1:]
    through_op = schema.from_arguments(schema.to_arguments(named.inputs, named.options))
    assert describe(*named[:2]) == describe(*calls[0][:2]) == describe(*through_op) and through_op[1] == named.options


def test_a_plug_in_that_claims_all_of_features_does_not_claim_a_later_one(monkeypatch):
    assert len(FEATURES) == 22
    problem = describe(*read_named_call({x.name: x.default for x in SIGNATURE.parameters.values()} | BASE)[:2])
    monkeypatch.setitem(table.ALL_FEATURES, "later", table.Feature("later", "a later option", lambda _: True, {}))
    monkeypatch.setattr(Problem, "features", {"later"})
    for backend in (Double(features=FEATURES), Math(), Triton(), Hopper()):
        assert "does not support a later option" in backend.refusals(problem, None, False)
