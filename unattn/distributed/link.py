"""The collectives. They move bytes, so any dtype can travel, and use the given group, so none is ever created."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

SM_MARGIN = 8
Message = tuple[int, Tensor]  # the other rank, and some rows


class Messages(NamedTuple):
    """One tensor's part in an exchange."""

    sends: Sequence[Message]  # at least one, though it may be empty
    receives: Sequence[tuple[int, int]]  # each rank and count of rows, to be laid end to end


class Transfer(NamedTuple):
    """An exchange under way. Until it is dropped, it keeps its buffers alive."""

    works: list[Any]
    sent: list[Message]
    received: list[Tensor]
    device: torch.device

    def wait(self) -> list[Tensor]:
        """On NCCL it is the current stream that waits, and not the host."""
        for work in self.works:
            work.wait()
        return [tensor.to(self.device) for tensor in self.received]


class Link:
    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    def check_device(self, name: str, device: torch.device) -> None:
        if device.type not in self._backends:
            raise ValueError(f"{name} must be on a device that the group serves, {list(self._backends)}, got {device}")

    def served(self, device: torch.device | None) -> torch.device:
        """That device if the group serves it, and otherwise one that it does."""
        return device if device and device.type in self._backends else torch.device(next(iter(self._backends)))

    def sm_margin(self, device: torch.device) -> int:
        """How many multiprocessors a transfer needs. NCCL copies with a kernel, and gloo with none."""
        is_copied_by_kernel = device.type == "cuda" and self._backends["cuda"] != "gloo"
        return SM_MARGIN if is_copied_by_kernel else 0

    def exchange(self, *parts: Messages) -> Transfer:
        """Starts all the messages that are not empty, at once. Those between two ranks pair off in order.

        NCCL wants every rank in a group's first operation, and here a rank may have no message. The comparison of
        the first calls has come before.
        """
        outgoing, incoming, received = [], [], []
        for sends, receives in parts:
            staged = [(rank, self._stage(rows)) for rank, rows in sends]
            counts = [count for _, count in receives]
            received.append(self._buffer(staged[0][1], sum(counts)))
            slots = zip(receives, received[-1].split(counts), strict=True)
            outgoing += [(rank, _bytes(rows)) for rank, rows in staged if rows.numel()]
            incoming += [(rank, _bytes(slot)) for (rank, _), slot in slots if slot.numel()]
        device = parts[0].sends[0][1].device
        return Transfer(self._start(incoming, outgoing, device), outgoing, received, device)

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked."""
        sent = self._stage(tensor)
        received = sent.new_empty((self.size, *sent.shape))
        if sent.numel():
            dist.all_gather(list(map(_bytes, received)), _bytes(sent), group=self.group)
        return received.to(tensor.device)

    def maximum(self, tensor: Tensor) -> Tensor:
        """Of each element, over the ranks."""
        return self.gather(tensor).amax(0)

    def gather_texts(self, text: str, device: torch.device) -> list[str]:
        """`all_gather_object` would use the current GPU, which need not be this rank's."""
        encoded = text.encode()
        longest = int(self.maximum(torch.tensor([len(encoded)], device=device)))
        rows = self.gather(torch.tensor(list(encoded.ljust(longest)), dtype=torch.uint8, device=device))
        return [bytes(row).decode().rstrip() for row in rows.tolist()]

    def _start(self, incoming: list[Message], outgoing: list[Message], device: torch.device) -> list[Any]:
        if self._backends[device.type] == "gloo":  # which cannot send to itself
            slots, own = ([x for rank, x in messages if rank == self.rank] for messages in (incoming, outgoing))
            for slot, rows in zip(slots, own, strict=True):
                slot.copy_(rows)
            incoming, outgoing = ([x for x in messages if x[0] != self.rank] for messages in (incoming, outgoing))
        operations = [
            dist.P2POp(operation, rows, group=self.group, group_peer=rank)
            for operation, messages in ((dist.irecv, incoming), (dist.isend, outgoing))
            for rank, rows in messages
        ]
        return dist.batch_isend_irecv(operations) if operations else []

    def _buffer(self, like: Tensor, rows: int) -> Tensor:
        return like.new_empty((rows, *like.shape[1:]))

    def _stage(self, tensor: Tensor) -> Tensor:
        # gloo cannot send from GPU memory.
        return tensor.contiguous().cpu() if self._backends[tensor.device.type] == "gloo" else tensor.contiguous()


def _bytes(tensor: Tensor) -> Tensor:
    # A contiguous tensor of one element or none can have any strides, which view() would refuse.
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
