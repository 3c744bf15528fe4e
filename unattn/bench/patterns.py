"""The kinds of mask and score function that a workload can name."""

import functools
import inspect
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn.rounding import ceil_div

Visibility = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of batch row, head, query token and key token


class Shape(NamedTuple):
    batch: int
    heads: int
    length: int
    device: torch.device | str


class Pattern(NamedTuple):
    """Its functions take scalars, as FlexAttention's do, and also indices that broadcast."""

    visibility: Visibility | None = None
    arguments: dict[str, Any] | None = None  # that unattn gets in place of `visibility`
    table: Tensor | None = None  # a learned bias, [heads, distances]

    @property
    def block_size(self) -> int | None:
        return (self.arguments or {}).get("block_size")

    @property
    def needs_functions(self) -> bool:
        """Whether unattn gets a function or a block mask."""
        return self.table is not None or (self.visibility is not None and "attn_mask" not in (self.arguments or {}))


def relative_bias(table: Tensor) -> Callable[..., Tensor]:
    """The score function for a pattern's table."""
    reach = table.shape[1] // 2
    return lambda score, b, h, q, kv: score + table[h, (q - kv).clamp(-reach, reach) + reach]


def _causal(shape: Shape) -> Pattern:
    return Pattern(lambda b, h, q, kv: kv <= q)


def _prefix_lm(shape: Shape, *, shortest: int = 512, longest: int = 2048) -> Pattern:
    prefix = _draw_lengths(shape, shortest, longest)
    return Pattern(lambda b, h, q, kv: (kv <= q) | (kv < prefix[b]))


def _streaming(shape: Shape, *, recent: int = 1024, first: int = 64) -> Pattern:
    return Pattern(lambda b, h, q, kv: (kv <= q) & ((q - kv < recent) | (kv < first)))


def _frames(shape: Shape, *, frame: int = 1560) -> Pattern:
    return Pattern(lambda b, h, q, kv: kv // frame <= q // frame)


def _block_diffusion(shape: Shape, *, block: int = 32) -> Pattern:
    half = ceil_div(shape.length, 2)  # the noisy tokens, which the clean ones follow

    def visibility(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        q_block, kv_block = q % half // block, kv % half // block
        of_noisy = ((kv < half) & (kv_block == q_block)) | ((kv >= half) & (kv_block < q_block))
        return ((q < half) & of_noisy) | ((q >= half) & (kv >= half) & (kv_block <= q_block))

    return Pattern(visibility)


def _documents(shape: Shape, *, documents: int = 10) -> Pattern:
    draw, starts = random.Random(0), torch.zeros(shape.batch, shape.length, dtype=torch.int32)
    for row in starts:
        row[draw.sample(range(1, shape.length), min(documents, shape.length) - 1)] = 1
    ids = starts.cumsum(1, dtype=torch.int32).to(shape.device)
    return Pattern(lambda b, h, q, kv: (kv <= q) & (ids[b, q] == ids[b, kv]))


def _sparse(shape: Shape, *, block: int = 128, one_in: int = 8) -> Pattern:
    blocks = ceil_div(shape.length, block)
    chances = torch.rand(1, shape.heads, blocks, blocks, generator=torch.Generator().manual_seed(0))
    kept = ((chances < 1 / one_in) | torch.eye(blocks, dtype=torch.bool)).to(shape.device)
    flags = kept[0].int()
    return Pattern(lambda b, h, q, kv: flags[h, q // block, kv // block] > 0, {"block_mask": kept, "block_size": block})


def _left_padded(shape: Shape, *, shortest: int = 0, longest: int = 1792) -> Pattern:
    padding = _draw_lengths(shape, shortest, longest)
    is_real = torch.arange(shape.length, device=shape.device) >= padding.view(-1, 1, 1, 1)
    return Pattern(lambda b, h, q, kv: kv >= padding[b], {"attn_mask": is_real})


def _keys(shape: Shape, *, one_in: int = 10) -> Pattern:
    chances = torch.rand(shape.batch, shape.length, generator=torch.Generator().manual_seed(0))
    is_real = (chances >= 1 / one_in).to(shape.device)
    return Pattern(lambda b, h, q, kv: is_real[b, kv])


def _relative_table(shape: Shape, *, reach: int = 128) -> Pattern:
    table = torch.randn(shape.heads, 2 * reach + 1, generator=torch.Generator().manual_seed(0))
    # Rounded, so that a peer's dense 16-bit bias holds the same numbers.
    return Pattern(table=table.bfloat16().to(shape.device, torch.float32).requires_grad_())


def _draw_lengths(shape: Shape, shortest: int, longest: int) -> Tensor:
    draw = functools.partial(random.Random(0).randint, shortest, longest)
    return torch.tensor([draw() for _ in range(shape.batch)], dtype=torch.int32, device=shape.device)


KINDS: dict[str, Callable[..., Pattern]] = {
    "causal": _causal,
    "prefix-lm": _prefix_lm,
    "streaming": _streaming,
    "frames": _frames,
    "block-diffusion": _block_diffusion,
    "documents": _documents,
    "sparse": _sparse,
    "left-padded": _left_padded,
    "keys": _keys,
    "relative-table": _relative_table,
}
KINDS_WITH_TENSORS = ("left-padded", "relative-table")  # that take the place of a bias
_MAY_BE_ZERO = ("shortest", "longest", "first")


def make_pattern(mask: Mapping[str, Any], shape: Shape) -> Pattern:
    return KINDS[mask["kind"]](shape, **_parameters(mask))


def find_fault(mask: Mapping[str, Any], length: int) -> str | None:
    """What is wrong with a workload's `mask`, or None."""
    kind = mask.get("kind")
    if not (isinstance(kind, str) and kind in KINDS):
        return f"mask's kind must be one of {list(KINDS)}, got {kind!r}"
    defaults = inspect.getfullargspec(KINDS[kind]).kwonlydefaults or {}
    parameters = defaults | _parameters(mask)
    for name, value in parameters.items():
        least = int(name not in _MAY_BE_ZERO)
        if name not in defaults:
            return f"the parameters of a {kind} mask are {list(defaults)}, got {name!r}"
        if type(value) is not int or value < least:
            return f"mask's {name} must be an integer, at least {least}, got {value!r}"
    if "longest" in parameters and not parameters["shortest"] <= parameters["longest"] < length:
        return f"mask needs shortest <= longest < {length}, got {parameters['shortest']} and {parameters['longest']}"
    return None


def _parameters(mask: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in mask.items() if name != "kind"}
