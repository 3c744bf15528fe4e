"""The collectives. They move bytes, so any dtype can travel, and use the whole group, so none is ever created."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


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

    def exchange(self, rows: Tensor, sends: list[int], receives: list[int], into: Tensor | None = None) -> Transfer:
        """Starts sending `sends[r]` of the rows to each rank r in turn, and receiving `receives[r]` from it."""
        sent = self._stage(rows)
        received = self._buffer(sent, sum(receives)) if into is None else into
        row_bytes = math.prod(sent.shape[1:]) * sent.itemsize
        incoming, outgoing = ([count * row_bytes for count in counts] for counts in (receives, sends))
        work = dist.all_to_all_single(_bytes(received), _bytes(sent), incoming, outgoing, self._group, async_op=True)
        return Transfer([work], [sent], received, rows.device)

    def pass_around(self, by_shift: dict[int, Tensor], receives: list[int]) -> Transfer:
        """As `exchange`, with a collective for each peer, so that rows that several need are not copied."""
        like = next(iter(by_shift.values()))
        received = self._buffer(self._stage(like[:0]), sum(receives))
        whole, slots = Transfer([], [], received, like.device), received.split(receives)
        for shift, rows in by_shift.items():
            reader, owner = (self.rank + shift) % self.size, (self.rank - shift) % self.size
            sends = [len(rows) * (rank == reader) for rank in range(self.size)]
            part = self.exchange(rows, sends, [n * (rank == owner) for rank, n in enumerate(receives)], slots[owner])
            whole.works.extend(part.works)
            whole.sent.extend(part.sent)
        return whole

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked."""
        sent = self._stage(tensor)
        received = sent.new_empty((self.size, *sent.shape))
        if sent.numel():
            dist.all_gather(list(map(_bytes, received)), _bytes(sent), group=self._group)
        return received.to(tensor.device)

    def gather_texts(self, text: str) -> list[str]:
        texts = [""] * self.size
        dist.all_gather_object(texts, text, group=self._group)
        return texts

    def _buffer(self, like: Tensor, rows: int) -> Tensor:
        return like.new_empty((rows, *like.shape[1:]))

    def _stage(self, tensor: Tensor) -> Tensor:
        # What gloo does with GPU memory depends on the collective and on how torch was built.
        return tensor.contiguous().cpu() if self._backends[tensor.device.type] == "gloo" else tensor.contiguous()


def _bytes(tensor: Tensor) -> Tensor:
    # A contiguous tensor of one element or none can have any strides, which view() would refuse.
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
