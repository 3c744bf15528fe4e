"""The time and memory of forward-mode and second derivatives, beside those of torch's math path."""

import argparse
import functools
import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import unattn
from unattn.timing import Effort, time_calls

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Step = Callable[[Attend, Sequence[Tensor]], Sequence[Tensor]]
_GPU = torch.device("cuda", 0)


def forward(attend: Attend, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return [attend(*tensors[:3])]


def jvp(attend: Attend, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch.func.jvp(attend, tuple(tensors[:3]), tuple(tensors[4:]))


def training_step(attend: Attend, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    qkv = [x.detach().requires_grad_() for x in tensors[:3]]
    return torch.autograd.grad(attend(*qkv), qkv, tensors[3])


def double_backward(attend: Attend, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """A training step, and a backward pass through its gradients to the inputs and to the output's gradient."""
    leaves = [x.detach().requires_grad_() for x in tensors[:4]]
    grads = torch.autograd.grad(attend(*leaves[:3]), leaves[:3], leaves[3], create_graph=True)
    return torch.autograd.grad(grads, leaves, tensors[4:])


def torch_math(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (query, key, value))).transpose(1, 2)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.derivatives", description=__doc__)
    parser.add_argument("--shape", nargs=4, type=int, default=[2, 8192, 16, 128], metavar=("B", "S", "H", "D"))
    parser.add_argument("--long", type=int, default=32768, help="the length at which memory is measured")
    arguments = parser.parse_args()
    batch, _, heads, dim = arguments.shape
    _times(_draw(*arguments.shape))
    _memory(_draw(batch, arguments.long, heads, dim))


def _draw(*shape: int) -> Sequence[Tensor]:
    """Query, key, value, the output's gradient, and tangents of the first three.

    They are not views of one tensor, since torch would give each tangent a copy of the size of that.
    """
    return [torch.randn(shape, dtype=torch.bfloat16, device=_GPU) for _ in range(7)]


def _head(tensors: Sequence[Tensor], row: int, head: int) -> list[Tensor]:
    return [x[row : row + 1, :, head : head + 1].clone() for x in tensors]


def _head_by_head(step: Step, tensors: Sequence[Tensor]) -> None:
    """The math path's matrices for all the heads at once would not fit."""
    for place in itertools.product(range(len(tensors[0])), range(tensors[0].shape[2])):
        step(torch_math, _head(tensors, *place))


def _times(tensors: Sequence[Tensor]) -> None:
    print(f"Milliseconds at {list(tensors[0].shape)}. torch's math path takes one head of one row at a time")
    for step, base in ((jvp, forward), (double_backward, training_step)):
        calls: dict[str, Callable[[], object]] = {
            "ours": functools.partial(step, unattn.attention, tensors),
            "base": functools.partial(base, unattn.attention, tensors),
            "torch": functools.partial(_head_by_head, step, tensors),
        }
        for call in calls.values():
            call()
        ours, own_base, theirs = (x / 1000 for x in time_calls(calls, _GPU, Effort(calls=3)).values())
        pairs = zip(_head(step(unattn.attention, tensors), 0, 0), step(torch_math, _head(tensors, 0, 0)), strict=True)
        difference = max(float((x - y).norm() / y.norm()) for x, y in pairs)
        print(
            f"{step.__name__:16} ours {ours:.1f}, which is {ours / own_base:.1f} times our {base.__name__} of "
            f"{own_base:.2f}; torch {theirs:.0f}; they differ by {difference:.1%}",
            flush=True,
        )


def _memory(tensors: Sequence[Tensor]) -> None:
    print(f"Peak GiB beyond the inputs and results at {list(tensors[0].shape)}")
    for step in (jvp, double_backward):
        ours, theirs = _peak(step, unattn.attention, tensors), _peak(step, torch_math, _head(tensors, 0, 0))
        print(f"{step.__name__:16} ours {ours}; torch, for one head of one row, {theirs}", flush=True)


def _peak(step: Step, attend: Attend, tensors: Sequence[Tensor]) -> str:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    try:
        results = step(attend, tensors)
    except torch.OutOfMemoryError:
        return "runs out of memory"
    return f"{(torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in results)) / 2**30:.2f}"


if __name__ == "__main__":
    main()
