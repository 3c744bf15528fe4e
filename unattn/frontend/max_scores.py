"""Each query's largest score, which FlexAttention can return and no kernel of ours does."""

from typing import Any

import torch
from torch import Tensor

from unattn.frontend.attention import DEFAULTS
from unattn.frontend.call import read_named_call
from unattn.ops.max_scores import run_op


def max_scores(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """`[batch, heads, tokens]`, for the arguments of `attention`; -inf where no key is visible. It has no gradient."""
    with torch.no_grad():
        call = read_named_call({**DEFAULTS, "query": query, "key": key, "value": value, **options})
        return run_op(call.inputs, call.options)
