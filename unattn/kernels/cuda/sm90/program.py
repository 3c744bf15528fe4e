"""A compiled variant on one GPU."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from unattn import _torch
from unattn.kernels.cuda.compiler import cached_cubin
from unattn.kernels.cuda.driver import PER_THREAD_STREAM, Function, Module
from unattn.kernels.cuda.sm90.aligned_rows import load_row_copy
from unattn.kernels.cuda.sm90.params import QUEUE_BYTES, QUEUES, source_of
from unattn.kernels.cuda.sm90.variants import BackwardTiling, DecodeTiling, Tiling, WideTiling, Work, kernel_of


class Program:
    def __init__(self, cubin: bytes, work: Work, tiling: Tiling, device: int) -> None:
        module = Module(cubin, device)
        other_groups = 0 if isinstance(tiling, DecodeTiling) else 1 + getattr(tiling, "output_groups", work.widens)
        threads = 128 * (tiling.consumers + other_groups)
        self.main = Function(module, f"unattn_{kernel_of(tiling)}", threads, tiling.shared_bytes(work))
        if isinstance(tiling, BackwardTiling):
            self.before = Function(module, "unattn_prepare_backward", 2 * tiling.block_q)
            self.after = Function(module, "unattn_finish_backward", 2 * tiling.block_q)
            self.round_key_sums = Function(module, "unattn_round_key_sums", 256)
        else:
            self.after = Function(module, "unattn_combine", 128)
            if isinstance(tiling, WideTiling) and tiling.result != "OUT":
                self.before = Function(module, "unattn_prepare_backward", 128)
            elif work.balances and not isinstance(tiling, DecodeTiling):
                self.before = Function(module, "unattn_balance", 256)
            self._first_queue = module.address_of("unattn_queues")
        if work.has_lists:
            self.find_blocks = Function(module, "unattn_find_blocks", 1024)
            self.sort_tiles = Function(module, "unattn_sort_tiles", 1024)
        self.device = device
        self._queue_numbers = itertools.count()
        self._queue_of_stream: dict[int, int] = {}

    def queue(self, stream: int) -> tuple[int, Tensor | None]:
        """The address of a queue for the forward kernel, and the tensor that holds it if it is this call's own.

        Calls on one stream share a queue: a call's first kernel is never launched early, so it follows the last.
        """
        # A graph may be replayed on any stream, and the per-thread handle names another stream in each thread.
        if stream != PER_THREAD_STREAM and not _torch.is_stream_capturing():
            number = self._queue_of_stream.get(stream)
            if number is None:
                number = self._queue_of_stream.setdefault(stream, next(self._queue_numbers))
            if number < QUEUES:
                return self._first_queue + QUEUE_BYTES * number, None
        queue = torch.zeros(QUEUE_BYTES, dtype=torch.uint8, device=self.device)
        return queue.data_ptr(), queue


@functools.cache
def load_programs(work: Work, tilings: tuple[Tiling, ...], device: int) -> dict[Tiling, Program]:
    """Every tiling that some length may choose is loaded at once, so that no later call has to wait for one."""
    if work.mask == "FULL_MASK":
        load_row_copy(device)
    with ThreadPoolExecutor() as threads:
        cubins = list(threads.map(lambda tiling: cached_cubin(source_of(work, tiling)), tilings))
    return {tiling: Program(cubin, work, tiling, device) for tiling, cubin in zip(tilings, cubins, strict=True)}
