"""Neighborhood attention beside our dense attention, NATTEN and flex, each checked against float32 and then timed."""

import argparse
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import unattn
from unattn.bench.reference import Sample, check
from unattn.timing import time_calls

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # on [B, *grid, H, D]
Rule = Callable[[Tensor, Tensor], Tensor]  # whether each query sees each key, by their flat indices
_SCORES_AT_ONCE = 1 << 26
_FLEX_BOXES = {1: (128,), 2: (8, 16), 3: (4, 4, 8)}  # each is one block of flex's mask


class Shape(NamedTuple):
    """One entry for each grid axis."""

    grid: tuple[int, ...]
    window: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    causal: tuple[bool, ...]

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        visible = query >= 0
        for length, window, stride, dilation, causal in reversed(list(zip(*self, strict=True))):
            i, j, query, key = query % length, key % length, query // length, key // length
            position, members = i // dilation, (length - i % dilation + dilation - 1) // dilation
            leader = position // stride * stride + (stride - 1 if causal else stride // 2)
            start = torch.minimum((leader - (window - 1 if causal else window // 2)).clamp(min=0), members - window)
            end = position + 1 if causal else start + window
            visible = visible & (i % dilation == j % dilation) & (start <= j // dilation) & (j // dilation < end)
        return visible


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.neighborhood", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    for name, default in {"grid": [16, 44, 80], "window": [8, 12, 24], "stride": [1], "dilation": [1]}.items():
        add(f"--{name}", type=int, nargs="+", default=default, help="for each grid axis, or one for all")
    add("--causal", type=int, nargs="+", default=[0], choices=[0, 1], help="likewise")
    add("--batch", type=int, default=1, help="rows of the batch")
    add("--heads", type=int, default=12, help="of query, key and value alike")
    add("--dim", type=int, default=128, help="of each head")
    add("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"], help="of the inputs")
    contenders = ["dense", "unattn", "unattn:triton", "natten", "flex"]
    add("-c", "--contenders", nargs="+", default=contenders, help="dense, natten, flex, unattn or unattn:BACKEND")
    add("-p", "--passes", nargs="+", default=["fwd", "train"], choices=["fwd", "train"], help="train is both passes")
    arguments = parser.parse_args(argv)
    axes = len(arguments.grid)
    given = [getattr(arguments, name) for name in Shape._fields]
    if axes > 3 or any(len(each) not in (1, axes) for each in given):
        parser.error(f"a grid has 1 to 3 axes, and each option one value or one for each axis, got {given}")
    if unknown := [name for name in arguments.contenders if name.partition(":")[0] not in contenders]:
        parser.error(f"a contender is dense, natten, flex, unattn or unattn:BACKEND, got {unknown}")
    shape = Shape(*(tuple(each * (axes // len(each))) for each in given))
    windows = tuple(n if window == -1 else window for n, window in zip(shape.grid, shape.window, strict=True))
    arguments.shape = shape._replace(window=windows, causal=tuple(map(bool, shape.causal)))
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    shape, device = arguments.shape, "cuda" if torch.cuda.is_available() else "cpu"
    size = (arguments.batch, *shape.grid, arguments.heads, arguments.dim)
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else device}, torch {torch.__version__}")
    print(f"{list(size)} in {arguments.dtype}, {shape}", flush=True)
    torch.manual_seed(0)
    *qkv, grad_out = (torch.randn(size, device=device, dtype=getattr(torch, arguments.dtype)) for _ in range(4))
    nearby, everywhere = (make_reference(qkv, grad_out, rule) for rule in (shape.sees, lambda query, key: key >= 0))

    for which in arguments.passes:
        calls, errors = {}, {}
        for name in arguments.contenders:
            try:
                call = functools.partial(run, make_attend(name, shape, device), qkv, grad_out, which == "train")
                results = [x.flatten(1, -3) for x in call()]
                errors[name], calls[name] = check(results, everywhere if name == "dense" else nearby), call
            except Exception as error:
                print(f"{which}: {name} SKIPPED: {' '.join(f'{type(error).__name__}: {error}'.split())[:300]}")
        times = time_calls(calls, torch.device(device))
        print(f"\n{which:16} {'ms':>9} {'x dense':>8} {'error':>8}")
        for name, microseconds in times.items():
            speed = f"{times['dense'] / microseconds:.2f}" if "dense" in times else "-"
            print(f"{name:16} {microseconds / 1000:9.3f} {speed:>8} {errors[name]:8.1e}", flush=True)


def run(attend: Attend, qkv: Sequence[Tensor], grad_out: Tensor, train: bool) -> list[Tensor]:
    leaves = [x.detach().requires_grad_(train) for x in qkv]
    out = attend(*leaves)
    return [out.detach(), *(torch.autograd.grad(out, leaves, grad_out) if train else ())]


@functools.cache
def make_attend(name: str, shape: Shape, device: str) -> Attend:
    if name == "dense":
        return lambda *qkv: unattn.attention(*(x.flatten(1, -3) for x in qkv)).unflatten(1, shape.grid)
    if name == "natten":
        import natten

        return lambda *qkv: getattr(natten, f"na{len(shape.grid)}d")(*qkv, *shape[1:])
    if name == "flex":
        return _flex(shape, device)
    return lambda *qkv: unattn.neighborhood_attention(*qkv, *shape[1:], backend=name.partition(":")[2] or "auto")


def _flex(shape: Shape, device: str) -> Attend:
    """Tokens are put in boxes if those divide the grid, so that flex skips most blocks. The copies are timed."""
    box, tokens = _FLEX_BOXES[len(shape.grid)], math.prod(shape.grid)
    if any(length % side for length, side in zip(shape.grid, box, strict=True)):
        box = (1,) * len(box)
    split = [size for length, side in zip(shape.grid, box, strict=True) for size in (length // side, side)]
    boxes_first = [*range(0, len(split), 2), *range(1, len(split), 2)]
    sizes, spacings = [split[at] for at in boxes_first], [math.prod(split[at + 1 :]) for at in boxes_first]

    def token_at(place: Tensor) -> Tensor:
        return sum(place // math.prod(sizes[at + 1 :]) % sizes[at] * spacings[at] for at in range(len(sizes)))

    def mask(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return shape.sees(token_at(query), token_at(key))

    def attend(*qkv: Tensor) -> Tensor:
        batch, *_, heads, dim = qkv[0].shape
        axes = [1 + at for at in boxes_first], list(range(1, 1 + len(split)))
        boxed = (x.view(batch, *split, heads, dim).movedim(*axes).flatten(1, -3).transpose(1, 2) for x in qkv)
        out = compiled(*boxed, block_mask=blocks).transpose(1, 2)
        return out.unflatten(1, sizes).movedim(*axes[::-1]).reshape(qkv[0].shape)

    # Compiled, so that the full mask is never stored.
    blocks = torch.compile(create_block_mask)(mask, None, None, tokens, tokens, device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return attend


def make_reference(qkv: Sequence[Tensor], grad_out: Tensor, sees: Rule) -> list[Sample]:
    """The output and gradients of the last head of the last row, in float32."""
    index = (-1, slice(None), -1)
    query, key, value, upstream = (x.flatten(1, -3)[index].float().requires_grad_() for x in (*qkv, grad_out))
    tokens, blocks = torch.arange(len(key), device=key.device), []
    for rows in tokens.split(max(1, _SCORES_AT_ONCE // len(key))):
        scores = query[rows] @ key.T * key.shape[1] ** -0.5
        out = scores.masked_fill(~sees(rows[:, None], tokens), -math.inf).softmax(1) @ value
        out.backward(upstream[rows].detach())
        blocks.append(out.detach())
    return [Sample((index,) * 4, (torch.cat(blocks), query.grad, key.grad, value.grad))]


if __name__ == "__main__":
    main()
