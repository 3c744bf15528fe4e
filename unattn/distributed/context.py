"""`ContextParallel`."""

import contextlib
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from unattn import _torch
from unattn.distributed import ops  # noqa: F401 (it defines them)
from unattn.distributed.agreement import Agreement
from unattn.distributed.arguments import check_fill, read_dim, read_host_lengths, read_sharded_call
from unattn.distributed.attention import attend
from unattn.distributed.lengths import sharding_of_shard, sharding_of_whole
from unattn.distributed.link import Link
from unattn.distributed.moves import Shards, describe_unshard
from unattn.distributed.ring import Mode
from unattn.distributed.sharding import Sharding
from unattn.layouts import from_bshd
from unattn.ops.lengths import Lengths
from unattn.ops.schema import call_op

_COMMS = ("p2p", "all_gather", "a2a", "a2a+p2p")
_ORDERS = ("zigzag", "contiguous")
_Subgroup = tuple[str, list[int]] | None  # its name and its ranks, unless it is the default group


class ContextParallel:
    """Attention over sequences whose tokens are spread across the ranks of a group.

    Every rank of the group must make the same calls in the same order, each with its own shards.

    Args:
        group: a process group or a 1-D `DeviceMesh`; by default, all ranks.
        comm: "p2p" fetches keys and values from a few ranks at a time, and "all_gather" from all at once.
            "a2a" is Ulysses: it trades heads for tokens. "a2a+p2p" does that within groups, and a ring between them.
        a2a_size: how many consecutive ranks make a Ulysses group under "a2a+p2p".
        order: "zigzag" gives each rank an early and a late chunk of a sequence, which balances a causal mask.
            "contiguous" gives rank r the r-th chunk.
    """

    def __init__(
        self, group: Any = None, comm: str = "p2p", a2a_size: int | None = None, order: str = "zigzag"
    ) -> None:
        if not isinstance(comm, str) or comm not in _COMMS:
            raise ValueError(f"comm must be one of {list(_COMMS)}, got {comm!r}")
        if not isinstance(order, str) or order not in _ORDERS:
            raise ValueError(f"order must be one of {list(_ORDERS)}, got {order!r}")
        self._comm, self._a2a_size, self._is_contiguous = comm, a2a_size, order == "contiguous"
        self._link: Link | None = None  # until an unpickled one finds its group
        self._join(_read_group(group))

    def shard(self, x: Tensor, dim: int = 1, seqlens: Lengths | None = None, fill: float = 0) -> Tensor:
        """This rank's tokens of `x` along `dim`, padded with `fill`. `seqlens` has the lengths of packed sequences."""
        dim = read_dim(x, dim)
        check_fill(x, fill)
        if fill != 0:
            is_real = self.shard(x.new_ones(x.shape[dim], dtype=torch.bool), 0, seqlens)
            is_real = is_real.view(len(is_real), *[1] * (x.ndim - dim - 1))
            return torch.where(is_real, self.shard(x, dim, seqlens), x.new_full((), fill))
        if not self._is_traced() or isinstance(seqlens, Tensor):  # whose values set the result's size
            return self._shard(x, dim, seqlens)
        dim, sharding = _read_whole(x, dim, seqlens, self._ranks, self._is_contiguous)
        return torch.ops.unattn.move_tokens(
            x, "cut", self._group_name, dim, list(sharding.lengths), self._is_contiguous
        )

    def unshard(self, x: Tensor, dim: int = 1, seqlens: Lengths | None = None) -> Tensor:
        """The whole, from every rank's shard; without padding if given `seqlens`. Backward keeps this rank's slice."""
        if not self._is_traced() or isinstance(seqlens, Tensor):
            return self._unshard(x, dim, seqlens)
        dim, sharding = _read_shard(x, dim, seqlens, self._ranks, self._is_contiguous)
        return torch.ops.unattn.move_tokens(
            x, "gather", self._group_name, dim, list(sharding.lengths), self._is_contiguous
        )

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, *args: Any, seqlens: Lengths | None = None,
        replicated: int = 0, **options: Any,
    ) -> Any:  # fmt: skip
        """This rank's shard of what `unattn.attention` returns for the whole, with the same options.

        `seqlens` holds the whole lengths, on the host: one for a dense batch, or one for each packed sequence. It is
        needed if the input is packed or `shard` padded it. For cross-attention or a right-padded batch, give whole
        lengths as `seqlens_Q` and `seqlens_KV` in its place. The first `replicated` tokens of query, key, value and
        the results are the same on every rank, and come before the sharded ones in the whole.

        `attn_mask` has this rank's rows and a whole sequence's columns. `max_logit` is over all ranks. Score and mask
        functions get the indices of the whole, and capture whole tensors. The gradient of such a tensor, of `sinks`
        and of replicated tokens is this rank's share.
        """
        args = (query, key, value, *args)
        if not self._is_traced() or options.get("fp8") is not None:
            return self._attend(args, options, seqlens, replicated)
        call = read_sharded_call(args, options, seqlens, replicated, self._is_contiguous)
        leading = (self._group_name, *self._mode, replicated, call.is_exact, call.is_contiguous)
        results = call_op("sharded_attention", leading, call.shards, call.options)
        results = [from_bshd(x, call.layout) if x.ndim == 4 else x for x in results]
        return results[0] if len(results) == 1 else tuple(results)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ContextParallel":
        """It stands for a group, which copies of a model share."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_comm", "_a2a_size", "_is_contiguous", "_subgroup")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_mode" in state:  # the first release could pickle one over all ranks
            size, one_round = state["_mode"]
            comm, a2a_size = ("all_gather", None) if one_round else ("a2a+p2p", size)
            state = {"_comm": comm, "_a2a_size": a2a_size, "_subgroup": None}
        vars(self).update({"_is_contiguous": False} | state, _link=None)
        with contextlib.suppress(ValueError):  # a model may be loaded where it will not attend
            self._joined()

    def _is_traced(self) -> bool:
        return torch.compiler.is_compiling() and self._link is not None

    @_torch.not_compiled
    def _shard(self, x: Tensor, dim: int, seqlens: Lengths | None) -> Tensor:
        link = self._joined()
        dim, sharding = _read_whole(x, dim, seqlens, link.size, self._is_contiguous)
        return Shards(link, sharding, dim).shard(x)

    @_torch.not_compiled
    def _unshard(self, x: Tensor, dim: int, seqlens: Lengths | None) -> Tensor:
        link = self._joined()

        def read() -> tuple[int, Sharding]:
            checked = _read_shard(x, dim, seqlens, link.size, self._is_contiguous)
            link.check_device("x", x.device)
            return checked

        axis, sharding = self._agreement.reach(link, x, read, lambda checked: describe_unshard(x, *checked))
        return Shards(link, sharding, axis).unshard(x)

    @_torch.not_compiled
    def _attend(self, args: tuple[Any, ...], options: dict[str, Any], seqlens: Any, replicated: Any) -> Any:
        return attend(
            self._joined(), self._mode, self._agreement, args, options, seqlens, replicated, self._is_contiguous
        )

    def _joined(self) -> Link:
        return self._link or self._join(_find_group(self._subgroup))

    def _join(self, group: Any) -> Link:
        link, world = Link(group), cast(dist.ProcessGroup, dist.group.WORLD)
        self._mode = Mode(_read_ulysses_size(self._comm, self._a2a_size, link.size), self._comm == "all_gather")
        self._group_name, self._ranks = (group or world).group_name, link.size
        is_world = group is None or group is world
        self._subgroup: _Subgroup = None if is_world else (self._group_name, dist.get_process_group_ranks(group))
        self._link, self._agreement = link, Agreement()
        return link


def _read_whole(x: Any, dim: Any, seqlens: Any, ranks: int, is_contiguous: bool) -> tuple[int, Sharding]:
    dim = read_dim(x, dim)
    return dim, sharding_of_whole(x.shape[dim], read_host_lengths("seqlens", seqlens), ranks, is_contiguous)


def _read_shard(x: Any, dim: Any, seqlens: Any, ranks: int, is_contiguous: bool) -> tuple[int, Sharding]:
    dim = read_dim(x, dim)
    return dim, sharding_of_shard("x", x.shape[dim], read_host_lengths("seqlens", seqlens), ranks, is_contiguous)


def _find_group(subgroup: _Subgroup) -> Any:
    """torch names groups in the order in which they are made, so a job that is started again has the same names."""
    world = _read_group(None)
    if subgroup is None:
        return world
    name, ranks = subgroup
    with contextlib.suppress(RuntimeError):
        if dist.get_process_group_ranks(group := _torch.group_named(name)) == ranks:
            return group
    raise ValueError(
        f"this ContextParallel was pickled with a group of the ranks {ranks}, which rank {dist.get_rank()} does not "
        "have here; replace it with a new one"
    )


def _read_group(group: Any) -> Any:
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError("group needs torch.distributed; call torch.distributed.init_process_group first")
    if isinstance(group, dist.DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"group must be one dimension of a DeviceMesh, such as mesh['cp'], got {group.ndim}")
        return group.get_group()
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"group must include this rank, {dist.get_rank()}")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup, a DeviceMesh or None, got {group!r}")
    return group


def _read_ulysses_size(comm: str, a2a_size: Any, ranks: int) -> int:
    if comm != "a2a+p2p":
        if a2a_size is not None:
            raise ValueError(f"a2a_size is for comm='a2a+p2p', got {a2a_size!r} with comm={comm!r}")
        return ranks if comm == "a2a" else 1
    if isinstance(a2a_size, bool) or not isinstance(a2a_size, int):
        raise TypeError(f"a2a_size must be an int with comm='a2a+p2p', got {a2a_size!r}")
    if a2a_size < 1 or ranks % a2a_size:
        raise ValueError(f"a2a_size must divide the group's {ranks} ranks, got {a2a_size}")
    return a2a_size
