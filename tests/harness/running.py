"""For tests that run one call in two ways and compare them."""

import functools

import torch

import unattn
from tests.harness.case import Case
from tests.harness.checker import assert_close
from tests.harness.targets import DTYPE

DENSE = Case(q_lens=(150, 150), heads=4, heads_kv=2, dtype=DTYPE, causal=True)
PACKED = DENSE.but(q_lens=(140, 9, 30), q_form="packed", lengths_as="bounded")
PADDED = PACKED.but(q_form="padded", kv_lens=(100, 170, 35), kv_form="padded")
PAGED = PADDED.but(q_lens=(1, 1, 1), q_form="dense", kv_form="paged", dim=128)
FORMS = {"dense": DENSE, "packed": PACKED, "padded": PADDED, "paged": PAGED}


def bind(call, backend="auto"):
    """`attention` as a function of query, key and value."""
    return functools.partial(unattn.attention, backend=backend, **call.kwargs)


def results_of(function, *args, **kwargs):
    """What `function` returns, then the gradients of those `args` that need one."""
    outputs = function(*args, **kwargs)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    leaves = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    if not (leaves and torch.is_grad_enabled()):
        return outputs
    ends = [x for x in outputs if x.requires_grad]
    upstream = [torch.arange(x.numel(), device=x.device).sin().to(x.dtype).view(x.shape) for x in ends]
    for leaf in leaves:
        leaf.grad = None
    torch.autograd.backward(ends, upstream)  # reentrant checkpointing cannot take autograd.grad
    return [x.detach() for x in outputs] + [leaf.grad for leaf in leaves]


def assert_same(got, expected):
    __tracebackhide__ = True
    assert [x.dtype for x in got] == [x.dtype for x in expected]
    for index, (one, other) in enumerate(zip(got, expected, strict=True)):
        assert_close(one, other, f"result {index}", expected[0].dtype)
