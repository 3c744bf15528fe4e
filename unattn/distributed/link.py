"""The collectives. They move bytes, so any dtype can travel, and use the whole group, so none is ever created."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Transfer(NamedTuple):
    """An exchange under way. Until it is dropped, it keeps both buffers alive."""

    work: Any
    sent: Tensor
    received: Tensor
    device: torch.device

    def wait(self) -> Tensor:
        """On NCCL it is the current stream that waits, and not the host."""
        self.work.wait()
        return self.received.to(self.device)


class Link:
    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))

    def check_device(self, name: str, device: torch.device) -> None:
        if device.type not in self._backends:
            raise ValueError(f"{name} must be on a device that the group serves, {list(self._backends)}, got {device}")

    def exchange(self, rows: Tensor, sends: list[int], receives: list[int]) -> Transfer:
        """Starts sending `sends[r]` of the rows to each rank r in turn, and receiving `receives[r]` from it."""
        sent = self._stage(rows)
        received = sent.new_empty((sum(receives), *sent.shape[1:]))
        row_bytes = math.prod(sent.shape[1:]) * sent.itemsize
        incoming, outgoing = ([count * row_bytes for count in counts] for counts in (receives, sends))
        work = dist.all_to_all_single(_bytes(received), _bytes(sent), incoming, outgoing, self._group, async_op=True)
        return Transfer(work, sent, received, rows.device)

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

    def _stage(self, tensor: Tensor) -> Tensor:
        # What gloo does with GPU memory depends on the collective and on how torch was built.
        return tensor.contiguous().cpu() if self._backends[tensor.device.type] == "gloo" else tensor.contiguous()


def _bytes(tensor: Tensor) -> Tensor:
    # A contiguous tensor of one element or none can have any strides, which view() would refuse.
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
