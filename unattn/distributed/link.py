"""The collectives. They move bytes, so any dtype can travel, and use the whole group, so none is ever created."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

Message = tuple[int, Tensor]  # the other rank, and some rows


class Transfer(NamedTuple):
    """An exchange under way. Until it is dropped, it keeps its buffers alive."""

    works: list[Any]
    sent: list[Tensor]
    received: Tensor
    device: torch.device

    def wait(self) -> Tensor:
        """On NCCL it is the current stream that waits, and not the host."""
        for work in self.works:
            work.wait()
        return self.received.to(self.device)


class Link:
    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    def check_device(self, name: str, device: torch.device) -> None:
        if device.type not in self._backends:
            raise ValueError(f"{name} must be on a device that the group serves, {list(self._backends)}, got {device}")

    def exchange(self, sends: Sequence[Message], receives: Sequence[tuple[int, int]]) -> Transfer:
        """Starts sending the messages, and receiving each (rank, count of rows) into one tensor, end to end.

        Messages between two ranks pair off in order. Every rank must have equally many for each of its peers.
        """
        sent = [(rank, self._stage(rows)) for rank, rows in sends]
        counts = [count for _, count in receives]
        received = self._buffer(sent[0][1], sum(counts))
        slots = [(rank, slot) for (rank, _), slot in zip(receives, received.split(counts), strict=True)]
        device = sends[0][1].device
        turns = zip(self._in_turns(slots), self._in_turns(sent), strict=True)
        works = [work for incoming, outgoing in turns for work in self._all_to_all(incoming, outgoing, device)]
        return Transfer(works, [rows for _, rows in sent], received, device)

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked."""
        sent = self._stage(tensor)
        received = sent.new_empty((self.size, *sent.shape))
        if sent.numel():
            dist.all_gather(list(map(_bytes, received)), _bytes(sent), group=self._group)
        return received.to(tensor.device)

    def maximum(self, tensor: Tensor) -> Tensor:
        """Of each element, over the ranks."""
        return self.gather(tensor).amax(0)

    def gather_texts(self, text: str) -> list[str]:
        texts = [""] * self.size
        dist.all_gather_object(texts, text, group=self._group)
        return texts

    def _in_turns(self, messages: list[Message]) -> list[list[Tensor]]:
        """The bytes of each rank's first message, then of each one's second, and so on."""
        by_rank: list[list[Tensor]] = [[] for _ in range(self.size)]
        for rank, rows in messages:
            by_rank[rank].append(_bytes(rows))
        nothing = messages[0][1].new_empty(0, dtype=torch.uint8)
        return [list(turn) for turn in itertools.zip_longest(*by_rank, fillvalue=nothing)]

    def _all_to_all(self, incoming: list[Tensor], outgoing: list[Tensor], device: torch.device) -> list[Any]:
        if self._backends[device.type] != "gloo":
            return [dist.all_to_all(incoming, outgoing, self._group, async_op=True)]
        # gloo's own takes only equal sizes, where it exists at all.
        incoming[self.rank].copy_(outgoing[self.rank])
        peers = [rank for rank in range(self.size) if rank != self.rank]
        return [
            *(dist.irecv(incoming[rank], group=self._group, group_src=rank) for rank in peers if len(incoming[rank])),
            *(dist.isend(outgoing[rank], group=self._group, group_dst=rank) for rank in peers if len(outgoing[rank])),
        ]

    def _buffer(self, like: Tensor, rows: int) -> Tensor:
        return like.new_empty((rows, *like.shape[1:]))

    def _stage(self, tensor: Tensor) -> Tensor:
        # gloo cannot send from GPU memory.
        return tensor.contiguous().cpu() if self._backends[tensor.device.type] == "gloo" else tensor.contiguous()


def _bytes(tensor: Tensor) -> Tensor:
    # A contiguous tensor of one element or none can have any strides, which view() would refuse.
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
