"""Computes a graph in torch, on inputs that broadcast against each other."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from unattn.mods.graph import Node, in_order
from unattn.mods.operations import OPERATIONS


def evaluate(
    results: Sequence[Node], inputs: Mapping[str, Tensor], captures: Sequence[Tensor], is_invariant: bool = False
) -> list[Tensor]:
    """If `is_invariant`, an element's bits do not depend on where in a tensor it lies."""
    device, ordered = next(iter(inputs.values())).device, in_order(results)
    last_uses = {operand: each for each in ordered for operand in each.operands if operand not in results}
    values: dict[Node, Tensor] = {}
    for each in ordered:
        operands = [values[operand] for operand in each.operands]
        match each.operation:
            case "input":
                value = inputs[each.value]
            case "constant":
                value = torch.full((), each.value, dtype=each.dtype, device=device)
            case "last":
                value = torch.full((), captures[each.value[0]].shape[each.value[1]] - 1, device=device)
            case "load":
                value = gather(captures[each.value], operands)
            case "cast":
                (value,) = operands
            case "exp2" | "power" if is_invariant and device.type == "cpu":
                # torch rounds these one way in whole vectors and another in the tail. With a stride, all is tail.
                spaced = (torch.stack([x, x], -1)[..., 0] for x in torch.broadcast_tensors(*operands))
                value = OPERATIONS[each.operation].torch(*spaced)
            case name:
                value = OPERATIONS[name].torch(*operands)
        values[each] = value.to(each.dtype)
        for operand in each.operands:  # a value may be as large as a tile
            if last_uses.get(operand) is each:
                values.pop(operand, None)
    return [values[result] for result in results]


def gather(tensor: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """`tensor[indices]`, which would read an index with no axes back from its device. ONNX takes only int64."""
    return torch.ops.aten.index.Tensor(tensor, [x.long() for x in indices]) if indices else tensor
