"""A small backend with whatever limits a test declares."""

import torch

import unattn
from unattn.backends.math import Math


class Double(unattn.Backend):
    """Computes as `math` does, but fails if it is handed a call beyond its limits. Logs the passes that it runs."""

    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

    def __init__(self, name="double", **limits):
        self.name, self.passes = name, []
        vars(self).update(limits)

    def forward(self, problem, inputs):
        self._admit(problem, inputs, backward=False)
        out, lse, max_logit, _ = Math().forward(problem, inputs)
        return out, lse if problem.needs_lse else None, max_logit

    def backward(self, problem, inputs, outputs, grad_out, grad_lse):
        self._admit(problem, inputs, backward=True)
        assert outputs.out.is_contiguous() and outputs.lse.is_contiguous()
        assert grad_lse is None or problem.lse_grad
        return Math().backward(problem, inputs, outputs, grad_out, grad_lse)

    def _admit(self, problem, inputs, backward):
        assert not problem.is_empty and not unattn.Backend.refusals(self, problem, None, backward)
        assert inputs.query.shape == (problem.q.batch, problem.q.tokens, problem.heads, problem.dim)
        assert inputs.value.shape == (problem.kv.batch, problem.kv.tokens, problem.heads_kv, problem.dim_v)
        assert (inputs.query.dtype, inputs.key.dtype) == (problem.dtype, problem.key_dtype)
        assert (inputs.sinks is not None, inputs.page_table is not None) == (problem.sinks, problem.kv.form == "paged")
        self.passes.append("backward" if backward else "forward")
