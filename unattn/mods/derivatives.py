"""The derivatives of a new score by the old one, and by what it loads from captured tensors."""

from typing import NamedTuple

from unattn.mods.graph import Node, cast, constant, in_order, node, where
from unattn.mods.operations import OPERATIONS


class Derivatives(NamedTuple):
    slope: Node  # by the old score
    by_load: tuple[tuple[Node, Node], ...]  # each load whose capture gets a gradient, and the derivative by it


def differentiate(result: Node, differentiated_captures: frozenset[int]) -> Derivatives:
    """In reverse mode, so that the derivatives share their work. All have the dtype of `result`."""
    adjoints, slope, by_load = {result: constant(1, result.dtype)}, constant(0, result.dtype), []
    for each in reversed(in_order([result])):
        if each not in adjoints:
            continue
        if each.operation == "input" and each.value == "score":
            slope = adjoints[each]
        elif each.operation == "load" and each.value in differentiated_captures:
            by_load.append((each, adjoints[each]))
        for operand, part in zip(each.operands, _parts(each, adjoints[each]), strict=False):
            if part is not None and operand.dtype.is_floating_point:
                adjoints[operand] = adjoints[operand] + part if operand in adjoints else part
    return Derivatives(slope, tuple(by_load))


def push_forward(derivatives: Derivatives, captures: int) -> Node:
    """The new score's tangent, from the input `t_score` and the captures' tangents, which follow so many captures."""
    slope, by_load = derivatives
    tangent = slope * node("input", slope.dtype, value="t_score")
    for load, derivative in by_load:
        tangent += derivative * cast(node("load", load.dtype, *load.operands, value=captures + load.value), slope.dtype)
    return tangent


def differentiate_twice(result: Node, tangent: Node, differentiated_captures: frozenset[int]) -> Derivatives:
    """The tangents of the gradients, where the input `grad` is the gradient of `result` and `t_grad` its tangent."""
    grad, t_grad = (node("input", result.dtype, value=name) for name in ("grad", "t_grad"))
    return differentiate(t_grad * result + grad * tangent, differentiated_captures)


def _parts(result: Node, adjoint: Node) -> list[Node | None]:
    """What each operand gets of `adjoint`."""
    if result.operation == "cast":
        return [adjoint]
    if result.operation == "where":
        return [None, where(result.operands[0], adjoint, 0.0), where(result.operands[0], 0.0, adjoint)]
    derivative = OPERATIONS[result.operation].derivative if result.operation in OPERATIONS else None
    partials = derivative(result, *result.operands) if derivative else ()
    return [None if partial is None else adjoint * cast(partial, adjoint.dtype) for partial in partials]
