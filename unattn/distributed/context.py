"""`ContextParallel`."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from unattn import _torch
from unattn.distributed.arguments import read_dim, read_shard_lengths, read_whole_lengths
from unattn.distributed.attention import Mode, attend
from unattn.distributed.link import Link
from unattn.distributed.moves import Shards
from unattn.ops.lengths import Lengths

_COMMS = ("p2p", "all_gather", "a2a", "a2a+p2p")


class ContextParallel:
    """Attention over sequences whose tokens are spread across the ranks of a group.

    Every rank of the group must make the same calls in the same order, each with its own shards.

    Args:
        group: a process group or a 1-D `DeviceMesh`; by default, all ranks.
        comm: "p2p" fetches keys and values from a few ranks at a time, and "all_gather" from all at once.
            "a2a" is Ulysses: it trades heads for tokens. "a2a+p2p" does that within groups, and a ring between them.
        a2a_size: how many consecutive ranks make a Ulysses group under "a2a+p2p".
    """

    def __init__(self, group: Any = None, comm: str = "p2p", a2a_size: int | None = None) -> None:
        if not isinstance(comm, str) or comm not in _COMMS:
            raise ValueError(f"comm must be one of {list(_COMMS)}, got {comm!r}")
        self._link = Link(_read_group(group))
        self._mode = Mode(_read_ulysses_size(comm, a2a_size, self._link.size), comm == "all_gather")

    @_torch.not_compiled
    def shard(self, x: Tensor, dim: int = 1, seqlens: Lengths | None = None) -> Tensor:
        """This rank's tokens of `x` along `dim`, padded with zeros. `seqlens` gives the lengths of packed sequences."""
        dim = read_dim(x, dim)
        return Shards(self._link, read_whole_lengths(x.shape[dim], seqlens, self._link.size), dim).shard(x)

    @_torch.not_compiled
    def unshard(self, x: Tensor, dim: int = 1, seqlens: Lengths | None = None) -> Tensor:
        """The whole, from every rank's shard; without padding if given `seqlens`. Backward keeps this rank's slice."""
        dim = read_dim(x, dim)
        self._link.check_device("x", x.device)
        return Shards(self._link, read_shard_lengths("x", x.shape[dim], seqlens, self._link.size), dim).unshard(x)

    @_torch.not_compiled
    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, *args: Any, seqlens: Lengths | None = None, **options: Any
    ) -> Any:
        """This rank's shard of what `unattn.attention` returns for the whole, with the same options.

        `seqlens` holds the whole lengths, on the host: one for a dense batch, or one for each packed sequence. It is
        needed if the input is packed or `shard` padded it. `attn_mask` has this rank's rows and a whole sequence's
        columns. `max_logit` is over all ranks. The gradient of `sinks` is this rank's share.
        """
        return attend(self._link, self._mode, (query, key, value, *args), options, seqlens)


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
