"""A call on DTensors. Each axis of the mesh splits the batch or the heads, or else its ranks do the same work."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unattn import _torch
from unattn.arguments.table import FIELDS, Options
from unattn.mods.indices import shift_indices, with_copy_of_first_capture
from unattn.mods.trace import Functions, trace
from unattn.ops.autograd import PLAIN_TENSORS
from unattn.ops.schema import call_op
from unattn.ops.validate import has_sequences_in_rows
from unattn.problem import Inputs

_MODULE = "torch.distributed.tensor"  # slow to import, and no DTensor exists until someone else has
_HAS_DOUBLE_BACKWARD = torch.__version__ >= "2.13"  # an older to_local cuts the graph without a word
_AXES = tuple(FIELDS[name].axes for name in Inputs._fields[:-1])
# What an axis of the mesh splits, as letters of Field.axes.
_BATCH, _HEADS, _QUERY_HEADS, _NOTHING = "bn", "hg", "h", ""


class _Split(NamedTuple):
    letters: str
    ranks: int
    rank: int


def has_dtensors(inputs: Inputs) -> bool:
    others = [x for x in (*inputs, *(inputs.captures or ())) if isinstance(x, Tensor) and type(x) not in PLAIN_TENSORS]
    module = sys.modules.get(_MODULE) if others else None
    return module is not None and any([isinstance(x, module.DTensor) for x in others])


def run_sharded(inputs: Inputs, options: Options) -> tuple[Any, ...]:
    """The fields of Outputs, as DTensors."""
    return (_trace_and_run if isinstance(options.tape, Functions) else _run)(inputs, options)


@_torch.not_compiled  # the captures are needed here, and Dynamo finds them only when its graph runs
def _trace_and_run(inputs: Inputs, options: Any) -> tuple[Any, ...]:
    tape, captures = trace(inputs.query, options.tape)
    return _run(inputs._replace(captures=captures), options._replace(tape=tape))


def _run(inputs: Inputs, options: Options) -> tuple[Any, ...]:
    dt = sys.modules[_MODULE]
    meshes = [x.device_mesh for x in (*inputs, *(inputs.captures or ())) if isinstance(x, dt.DTensor)]
    mesh = meshes[0]
    if any([other != mesh for other in meshes]):
        raise ValueError(f"all DTensors of a call must be on one device mesh, got {meshes}")
    splits = _choose_splits(inputs, mesh)
    local = [_to_local(x, axes, mesh, splits) for x, axes in zip(inputs[:-1], _AXES, strict=True)]
    captures = inputs.captures and tuple([_to_local(x, "", mesh, splits) for x in inputs.captures])
    if inputs.seed is not None:
        local[Inputs._fields.index("seed")] = _seed_of_shard(inputs.seed, mesh, splits)
    if options.tape:
        batch, _, heads, _ = local[0].shape
        tape = shift_indices(options.tape, batch * _place("b", splits), heads * _place("h", splits))
        if options.block_shape:  # the function reads the whole table, but the op checks its first capture's shape
            _check_blocks(captures[0], inputs, splits)
            tape, captures = with_copy_of_first_capture(tape), (_slice(captures[0], "nhqk", splits), *captures)
        options = options._replace(tape=tape)
    out, lse, max_logit, _ = call_op("attention", (), Inputs(*local, captures), options)  # type: ignore[call-arg]
    if not (_HAS_DOUBLE_BACKWARD or torch.compiler.is_dynamo_compiling()) and out.grad_fn is not None:
        out.grad_fn.register_prehook(_refuse_double_backward)
    out = dt.DTensor.from_local(out, mesh, _placements("bthd", splits))
    lse = dt.DTensor.from_local(lse, mesh, _placements("bht", splits)) if options.return_lse else None
    if not options.return_max_logit:
        return out, lse, None, None
    return out, lse, dt.DTensor.from_local(max_logit, mesh, _placements("h", splits, dt.Partial("max"))), None


def _refuse_double_backward(grads: Any) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("unattn.attention on DTensors needs torch 2.13 for create_graph=True")


def _choose_splits(inputs: Inputs, mesh: Any) -> list[_Split]:
    """Follows the first of query, key and value that is split in a way that attention can keep."""
    batch, _, heads, _ = inputs.query.shape
    heads_kv, has_rows, splits = inputs.key.shape[2], has_sequences_in_rows(inputs), []
    for axis in range(mesh.ndim):
        ranks, letters = mesh.size(axis), _NOTHING
        for placement in [x.placements[axis] for x in inputs[:3] if hasattr(x, "placements")]:
            if placement.is_shard(0) and has_rows and batch % ranks == 0:
                letters, batch = _BATCH, batch // ranks
            elif placement.is_shard(2) and heads_kv % ranks == 0:
                letters, heads, heads_kv = _HEADS, heads // ranks, heads_kv // ranks
            elif placement.is_shard(2) and heads_kv == 1 and heads % ranks == 0:
                letters, heads = _QUERY_HEADS, heads // ranks
            if letters:
                break
        splits.append(_Split(letters, ranks, mesh.get_local_rank(axis)))
    return splits


def _split_axis(axes: str, split: _Split) -> int | None:
    found = [place for place, letter in enumerate(axes) if letter in split.letters]
    return found[0] if found else None


def _own_axes(tensor: Tensor, axes: str) -> str:
    """Without those that it lacks or broadcasts along."""
    axes = axes[max(len(axes) - tensor.ndim, 0) :]
    return "".join([letter if size > 1 else "d" for letter, size in zip(axes, tensor.shape, strict=False)])


def _placements(axes: str, splits: Sequence[_Split], if_shared: Any = None) -> list[Any]:
    """`if_shared` is for an axis of the mesh that splits the work, but not this tensor."""
    dt, placements = sys.modules[_MODULE], []
    for split in splits:
        axis = _split_axis(axes, split)
        if axis is not None:
            placements.append(dt.Shard(axis))
        else:
            placements.append(if_shared if split.letters and if_shared is not None else dt.Replicate())
    return placements


def _to_local(given: Any, axes: str, mesh: Any, splits: Sequence[_Split]) -> Any:
    dt = sys.modules[_MODULE]
    if isinstance(given, list):
        given = torch.tensor(given, dtype=torch.int64, device="cpu")
    if not isinstance(given, Tensor):
        return given
    if not isinstance(given, dt.DTensor):
        if not (given.requires_grad and torch.is_grad_enabled()):
            return _slice(given, axes, splits)
        given = dt.DTensor.from_local(given, mesh, [dt.Replicate()] * mesh.ndim)  # which sums the ranks' gradients
    axes = _own_axes(given, axes)
    if list(given.placements) != _placements(axes, splits):
        given = given.redistribute(mesh, _placements(axes, splits))
    return given.to_local(grad_placements=_placements(axes, splits, dt.Partial()))


def _slice(tensor: Tensor, axes: str, splits: Sequence[_Split]) -> Tensor:
    axes = _own_axes(tensor, axes)
    for split in splits:
        axis = _split_axis(axes, split)
        if axis is not None:
            size = tensor.shape[axis] // split.ranks
            tensor = tensor.narrow(axis, split.rank * size, size)
    return tensor


def _place(letters: str, splits: Sequence[_Split]) -> int:
    """Which of the shards along those axes this rank has."""
    place = 0
    for split in splits:
        if _split_axis(letters, split) is not None:
            place = place * split.ranks + split.rank
    return place


def _seed_of_shard(seed: Tensor, mesh: Any, splits: Sequence[_Split]) -> Tensor:
    """Ranks that do the same work must draw alike, and the others must not, however their generators were seeded."""
    dt = sys.modules[_MODULE]
    placements = [dt.Replicate() if split.letters else dt.Partial("max") for split in splits]
    return dt.DTensor.from_local(seed, mesh, placements).full_tensor() + _place("bh", splits)


def _check_blocks(table: Tensor, inputs: Inputs, splits: Sequence[_Split]) -> None:
    for letter, size, whole in (
        ("b", table.shape[0], inputs.query.shape[0]),
        ("h", table.shape[1], inputs.query.shape[2]),
    ):
        if size not in (1, whole) and any(letter in split.letters for split in splits):
            raise ValueError(f"block_mask must be for the whole batch and all heads, got shape {tuple(table.shape)}")
