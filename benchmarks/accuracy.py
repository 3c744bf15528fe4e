"""Error against float64 on inputs that are hard for a fused softmax, beside that of torch's fused kernels."""

import argparse
import functools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import unattn

KINDS = ("normal", "peaked", "sharp", "one_hot", "sink", "rising", "large_mean")
QUANTITIES = ("out", "dq", "dk", "dv")
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
_QUERIES_AT_ONCE = 1024


def make_hard(kind: str, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From standard normal [batch, tokens, heads, dim] tensors. Scores are meant to have the default scale."""
    query, key, value, root = query.clone(), key.clone(), value.clone(), math.sqrt(query.shape[3])
    if kind in ("peaked", "sharp"):  # scores with a deviation of 4, or of 40
        query *= 4 if kind == "peaked" else 40
    elif kind == "one_hot":  # each query's own key leads by about 18
        own = key.repeat_interleave(query.shape[2] // key.shape[2], 2)
        query = 18 * root * own / own.square().sum(3, keepdim=True)
    elif kind == "sink":  # the first key leads by 17, and its value is zero
        query[..., 0], key[..., 0], key[:, 0], value[:, 0] = 17, 0, 0, 0
        key[:, 0, :, 0] = root
    elif kind == "rising":  # later keys score higher, by 40 from first to last
        query[..., 0], key[..., 0] = root, torch.linspace(-20, 20, key.shape[1], device=key.device)[:, None]
    elif kind == "large_mean":
        key, value = key + 8, value + 8
    elif kind != "normal":
        raise ValueError(f"kind must be one of {KINDS}, got {kind!r}")
    return query, key, value


def draw(kind: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> list[Tensor]:
    """Query, key, value and the output's gradient."""
    generator = torch.Generator(device).manual_seed(0)
    *qkv, grad_out = torch.randn((4, *shape), generator=generator, device=device)
    return [x.to(dtype) for x in (*make_hard(kind, *qkv), grad_out)]


def exact_results(tensors: Sequence[Tensor], is_causal: bool) -> list[Tensor]:
    query, key, value = (x.double().transpose(1, 2).requires_grad_() for x in tensors[:3])
    blocks, keys = [], torch.arange(key.shape[2], device=key.device)
    for first in range(0, query.shape[2], _QUERIES_AT_ONCE):
        rows = slice(first, first + _QUERIES_AT_ONCE)
        scores = query[:, :, rows] @ key.mT / math.sqrt(query.shape[3])
        out = (scores.masked_fill(keys > keys[rows, None], -math.inf) if is_causal else scores).softmax(3) @ value
        out.backward(tensors[3].transpose(1, 2)[:, :, rows].double())
        blocks.append(out.detach())
    return [x.transpose(1, 2) for x in (torch.cat(blocks, 2), query.grad, key.grad, value.grad)]


def errors_of(attend: Attend, tensors: Sequence[Tensor], exact: Sequence[Tensor]) -> dict[str, float]:
    """Each quantity's error in norm, relative to its own."""
    qkv = [x.detach().requires_grad_() for x in tensors[:3]]
    out = attend(*qkv)
    results = (out.detach(), *torch.autograd.grad(out, qkv, tensors[3]))
    return {
        name: float((x - right).norm() / right.norm())
        for name, x, right in zip(QUANTITIES, results, exact, strict=True)
    }


def _torch_kernel(kernel: SDPBackend, query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> Tensor:
    with sdpa_kernel(kernel):
        heads_first = (x.transpose(1, 2) for x in (query, key, value))
        return F.scaled_dot_product_attention(*heads_first, is_causal=is_causal).transpose(1, 2)


flash2 = functools.partial(_torch_kernel, SDPBackend.FLASH_ATTENTION)
efficient = functools.partial(_torch_kernel, SDPBackend.EFFICIENT_ATTENTION)  # the one for float32


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["hopper", "triton"])
    parser.add_argument("--shape", nargs=4, type=int, default=[1, 4096, 4, 128], metavar=("B", "S", "H", "D"))
    parser.add_argument("--dense", action="store_true", help="without the causal mask")
    arguments = parser.parse_args()
    is_causal = not arguments.dense
    print(f"The relative error of torch's kernel in {', '.join(QUANTITIES)}; then each backend's over it")
    for dtype, peer in ((torch.bfloat16, flash2), (torch.float16, flash2), (torch.float32, efficient)):
        for kind in KINDS:
            tensors = draw(kind, arguments.shape, dtype, "cuda")
            exact = exact_results(tensors, is_causal)
            base = errors_of(functools.partial(peer, is_causal=is_causal), tensors, exact)
            cells = [" ".join(f"{error:.1e}" for error in base.values())]
            for backend in (x for x in arguments.backends if dtype != torch.float32 or x != "hopper"):
                own = errors_of(
                    functools.partial(unattn.attention, is_causal=is_causal, backend=backend), tensors, exact
                )
                cells.append(f"{backend} " + " ".join(f"{own[name] / base[name]:5.2f}" for name in QUANTITIES))
            print(f"{str(dtype).removeprefix('torch.'):9}{kind:11}", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
