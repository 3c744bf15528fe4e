"""A pass is a chain of steps: any rewrites, then a kernel."""

import math
from typing import Protocol

import torch
from torch import Tensor

from unattn.backends import Backend
from unattn.kernels.captures import zero_capture_gradients
from unattn.problem import Gradients, Inputs, Outputs, Problem


class Step(Protocol):
    problem: Problem

    def forward(self, inputs: Inputs) -> Outputs: ...

    def backward(self, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients: ...


class BackendStep:
    """The end of a chain: a backend, bound to its problem."""

    def __init__(self, problem: Problem, backend: Backend) -> None:
        self.problem = problem
        self.backend = backend

    def forward(self, inputs: Inputs) -> Outputs:
        return Outputs(*self.backend.forward(self.problem, inputs))

    def backward(self, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        grads = self.backend.backward(self.problem, inputs, outputs, grad_out, grad_lse)
        return grads if type(grads) is Gradients else Gradients(*grads)


class NoScores:
    """Stands in for the kernel when there is no query or no key, which crashes several."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def forward(self, inputs: Inputs) -> Outputs:
        problem, q = self.problem, self.problem.q
        out = inputs.query.new_zeros((q.batch, q.tokens, problem.heads, problem.dim_v), dtype=problem.out_dtype)
        lse = out.new_full((q.batch, problem.heads, q.tokens), -math.inf, dtype=problem.lse_dtype)
        max_logit = out.new_full((problem.heads,), -math.inf, dtype=torch.float32) if problem.max_logit else None
        return Outputs(out, lse, max_logit)

    def backward(self, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        grad_mask = torch.zeros_like(inputs.mask) if inputs.mask is not None and self.problem.mask_grad else None
        dq, dk, dv = map(torch.zeros_like, (inputs.query, inputs.key, inputs.value))
        return Gradients(dq, dk, dv, grad_mask, None, zero_capture_gradients(self.problem, inputs))
