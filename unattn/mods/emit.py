"""Prints a graph as straight-line CUDA or Triton."""

import math
import struct
from collections.abc import Mapping, Sequence

import torch

from unattn.mods.graph import BOOL, FLOAT32, Node, in_order
from unattn.mods.operations import OPERATIONS

# CUDA holds a 16-bit float widened, and names the type that it is stored in where that differs.
CUDA_TYPES = {
    torch.bool: "bool", torch.uint8: "u8", torch.int8: "signed char", torch.int16: "short", torch.int32: "int",
    torch.int64: "i64", torch.float16: "float", torch.bfloat16: "float", torch.float32: "float",
    torch.float64: "double",
}  # fmt: skip
_CUDA_STORED = {torch.float16: "Float16", torch.bfloat16: "BFloat16"}


def emit_cuda(results: Sequence[Node], known: Mapping[Node, str] | None = None) -> tuple[list[str], list[str]]:
    """Statements, and the name that each result then has. They read captured tensors from `p.captures`.

    The `known` nodes have names already.
    """
    names = dict(known or {})
    lines = []
    for each in in_order(results, names):
        names[each] = f"x{len(names)}"
        lines.append(
            f"const {CUDA_TYPES[each.dtype]} {names[each]} = {_cuda(each, [names[x] for x in each.operands])};"
        )
    return lines, [names[result] for result in results]


def emit_triton(results: Sequence[Node]) -> tuple[list[str], list[str]]:
    """As `emit_cuda`. Capture number n is `captures[n]`, which has a `pointer`, and `lasts` and `strides` by axis.

    They also read the constants IS_NVIDIA and HARDWARE_TANH.
    """
    names: dict[Node, str] = {}
    lines = []
    for each in in_order(results):
        names[each] = f"x{len(names)}"
        lines.append(f"{names[each]} = {_triton(each, [names[x] for x in each.operands])}")
    return lines, [names[result] for result in results]


def _cuda(each: Node, operands: list[str]) -> str:
    stored = _CUDA_STORED.get(each.dtype)
    match each.operation:
        case "input":
            return each.value
        case "constant" if each.dtype.is_floating_point:
            return f"__longlong_as_double({struct.unpack('Q', struct.pack('d', each.value))[0]:#x}ull)"
        case "constant":
            return f"i64({int(each.value) % 2**64:#x}ull)"
        case "last":
            return "p.captures[{}].lasts[{}]".format(*each.value)
        case "load":
            address = ", ".join([f"p.captures[{each.value}]", *operands])
            return f"read(element<{stored or CUDA_TYPES[each.dtype]}>({address}))"
        case "cast":
            return f"rounded_to({stored}{{}}, {operands[0]})" if stored else operands[0]
    operation = OPERATIONS[each.operation]
    is_fast = operation.fast_cuda and each.dtype == FLOAT32 and "score" in each.inputs
    return (operation.fast_cuda if is_fast else operation.cuda).format(*operands)


def _triton(each: Node, operands: list[str]) -> str:
    dtype = "tl.int1" if each.dtype == BOOL else str(each.dtype).replace("torch.", "tl.")
    match each.operation:
        case "input":
            return each.value
        case "constant":
            return f"tl.full([], {each.value if math.isfinite(each.value) else f'float({str(each.value)!r})'}, {dtype})"
        case "last":
            return "captures[{}].lasts[{}]".format(*each.value)
        case "load":
            capture = f"captures[{each.value}]"
            # The indices that vary least come first, so that only the last sums are done for each pair.
            axes = sorted(range(len(operands)), key=lambda axis: len(each.operands[axis].inputs - {"b", "h"}))
            steps = (f"{operands[axis]}.to(tl.int64) * {capture}.strides[{axis}]" for axis in axes)
            address = " + ".join([f"{capture}.pointer", *steps])
            is_by_pair = each.inputs >= {"q", "kv"} or "score" in each.inputs
            loaded = f"gather({address}, IS_NVIDIA)" if is_by_pair else f"tl.load({address})"
            return f"{loaded} != 0" if each.dtype == BOOL else loaded
        case "cast":
            return f"to_bfloat16({operands[0]})" if each.dtype == torch.bfloat16 else f"{operands[0]}.to({dtype})"
    operation = OPERATIONS[each.operation]
    is_fast = operation.fast_triton and each.dtype == FLOAT32 and "score" in each.inputs
    text = (operation.fast_triton if is_fast else operation.triton).format(*operands)
    # Triton's interpreter would broadcast a comparison of scalars in the dtype of its operands.
    is_of_scalars = each.dtype == BOOL != each.operands[-1].dtype and each.inputs <= {"b", "h"}
    return f"tl.where({text}, True, False)" if is_of_scalars else text
