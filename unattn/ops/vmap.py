"""The ops under vmap. The mapped axis joins the batch or the heads, and where it can join neither the op is looped."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn import _torch
from unattn.arguments.table import FIELDS, Options
from unattn.mods.indices import used_indices
from unattn.ops import library
from unattn.ops.schema import from_arguments, to_arguments
from unattn.ops.validate import has_sequences_in_rows
from unattn.problem import DIFFERENTIABLE, FIXED_GRADIENTS, FLOAT8, Inputs

_OUT, _LSE = "bthd", "bht"  # as in Field.axes
_AXES = [FIELDS[name].axes for name in Inputs._fields[:-1]]
_GRADIENT_AXES = [_AXES[index] for index in DIFFERENTIABLE[:-1]]
_MASK, _SINKS = 3, 4  # in Inputs, and among the differentiable tensors


class _Signature(NamedTuple):
    leading: tuple[str, ...]  # the axes of the op's arguments before its tangents or the call; "" if it has none
    results: tuple[str, ...]  # likewise, of its results before the gradients
    takes_tangents: bool = False
    gives_gradients: bool = False


_BACKWARD = _Signature((_OUT, _LSE, _OUT, _LSE, ""), (), gives_gradients=True)
_SIGNATURES = {
    "attention": _Signature((), (_OUT, _LSE, "h", "")),
    "attention_backward": _BACKWARD,
    "attention_backward_with_captures": _BACKWARD,
    "attention_tangent": _Signature((), (_OUT, _LSE), takes_tangents=True),
    "attention_second_order": _Signature((_OUT, _LSE), (_OUT, _LSE), takes_tangents=True, gives_gradients=True),
}


class _Mapped(NamedTuple):
    """A tensor with the mapped axis first, if need be by broadcasting."""

    tensor: Tensor
    varies: bool

    @property
    def shape(self) -> torch.Size:
        return self.tensor.shape[1:]


class _Fold(NamedTuple):
    letters: str  # of the axes that the mapped one joins
    size: int  # of the mapped axis
    whole: int  # the sequences or the query heads

    def join(self, mapped: _Mapped | None, axes: str, is_differentiated: bool = True) -> Tensor | None:
        if mapped is None:
            return None
        axis = self._axis(axes)
        if axis is None:
            return mapped.tensor[0]
        shape = _padded(mapped.shape, axes)
        if shape[axis] == 1 and not (mapped.varies or is_differentiated):
            return mapped.tensor[0]
        full = [self.whole if place == axis and axes[axis] != "g" else -1 for place in range(len(axes))]
        return mapped.tensor.reshape(self.size, *shape).expand(-1, *full).movedim(0, axis).flatten(axis, axis + 1)

    def split(self, result: Tensor, axes: str, shape: Sequence[int] | None = None) -> Tensor:
        """`shape` is that of a gradient's input, which may have been broadcast."""
        axis = self._axis(axes)
        if axis is None:
            return result.expand(self.size, *result.shape)
        result = result.unflatten(axis, (self.size, result.shape[axis] // self.size)).movedim(axis, 0)
        if shape is None:
            return result
        return result.sum_to_size(self.size, *_padded(shape, axes)).reshape(self.size, *shape)

    def _axis(self, axes: str) -> int | None:
        return next((place for place, letter in enumerate(axes) if letter in self.letters), None)


def _padded(shape: Sequence[int], axes: str) -> tuple[int, ...]:
    return (1,) * (len(axes) - len(shape)) + tuple(shape)


def _rule(name: str, info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
    return _run_mapped(name, info.batch_size, dims, arguments), 0


def _rule_for_autograd(name: str, *given: Any) -> Any:
    with _torch.outside_autograds_vmap(given) as (size, dims, arguments, as_mapped):
        results = _run_mapped(name, size, dims, arguments)
    return type(results)(map(as_mapped, results))


def _run_mapped(name: str, size: int, dims: Sequence[Any], arguments: Sequence[Any]) -> Any:
    """The results have the mapped axis first."""
    op, signature = getattr(torch.ops.unattn, name).default, _SIGNATURES[name]
    if size == 0:
        raise ValueError("unattn.attention cannot be mapped over an axis of size 0")
    mapped = [_map(x, dim, size) for x, dim in zip(arguments, dims, strict=True)]
    count = len(signature.leading)
    tangents, places = mapped[count : count + 2] if signature.takes_tangents else ((), ())
    inputs, options = from_arguments(mapped[count + 2 * signature.takes_tangents :])
    wanted = library.differentiated(inputs, options) if signature.gives_gradients else []
    differentiated = {*places, *(place for place, x in enumerate(wanted) if x is not None)}
    fold = _choose_fold(inputs, options, differentiated, size)
    if fold is None:
        each = [op(*[_pick(x, index) for x in mapped]) for index in range(size)]
        return type(each[0])(map(torch.stack, zip(*each, strict=True)))
    leading: list[Any] = [fold.join(x, axes) for x, axes in zip(mapped, signature.leading, strict=False)]
    if signature.takes_tangents:
        leading += [[fold.join(x, _GRADIENT_AXES[at]) for x, at in zip(tangents, places, strict=True)], places]
    may_broadcast = {Inputs._fields.index("alibi"), *({_MASK} - differentiated)}
    fixed: Sequence[Any] = (_with_a_list_for_each_head(inputs) if "g" in fold.letters else inputs)[:-1]
    joined = [fold.join(fixed[at], axes, at not in may_broadcast) for at, axes in enumerate(_AXES)]
    captures = inputs.captures and tuple(x.tensor[0] for x in inputs.captures)
    results = op(*leading, *to_arguments(Inputs._make((*joined, captures)), options))
    split = [fold.split(x, axes) for x, axes in zip(results, signature.results, strict=False)]
    for grad, x, axes in zip(results[len(split) :], wanted, _GRADIENT_AXES, strict=False):
        split.append(fold.split(grad, "") if x is None else fold.split(grad, axes, x.shape))
    return type(results)(split)


def _with_a_list_for_each_head(inputs: Any) -> Any:
    """Once the mapped axis has joined the KV heads, they no longer share one list of keys."""
    if inputs.key_indices is None:
        return inputs
    lists = inputs.key_indices.tensor.expand(-1, -1, -1, inputs.key.shape[2], -1)
    return inputs._replace(key_indices=inputs.key_indices._replace(tensor=lists))


def _map(argument: Any, dim: Any, size: int) -> Any:
    if isinstance(argument, Tensor):
        is_mapped = dim is not None
        return _Mapped(argument.movedim(dim, 0) if is_mapped else argument.expand(size, *argument.shape), is_mapped)
    if isinstance(argument, list):
        return [_map(x, own, size) for x, own in zip(argument, dim, strict=True)]
    return argument


def _pick(argument: Any, index: int) -> Any:
    if isinstance(argument, list):
        return [_pick(x, index) for x in argument]
    return argument.tensor[index] if isinstance(argument, _Mapped) else argument


def _choose_fold(inputs: Any, options: Options, differentiated: set[int], size: int) -> _Fold | None:
    """`inputs` are an Inputs of _Mapped."""
    # Dropout draws by position, and each pass must repeat the draw although it may be mapped in another way.
    if options.dropout_p or inputs.page_table or inputs.key.tensor.dtype in FLOAT8:
        return None
    if any(x.varies for x in inputs.captures or ()) or any(place >= FIXED_GRADIENTS for place in differentiated):
        return None
    (batch, _, heads, _), used = inputs.query.shape, used_indices(options.tape)
    is_by_head = options.return_max_logit or _SINKS in differentiated or (inputs.sinks and inputs.sinks.varies)
    if has_sequences_in_rows(inputs) and not is_by_head and "b" not in used:
        return _Fold("bn", size, batch)
    if not any(x and x.varies for x in inputs[6:10]) and "h" not in used:
        return _Fold("hg", size, heads)
    return None


for _name in _SIGNATURES:
    library.define_vmap(_name, functools.partial(_rule, _name))
    library.define_autograds_vmap(_name, functools.partial(_rule_for_autograd, _name))
