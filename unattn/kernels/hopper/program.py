"""A compiled variant on one GPU, and what both passes do to launch it."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from unattn.kernels.cuda.compiler import cached_cubin
from unattn.kernels.cuda.driver import Kernel, Module
from unattn.kernels.hopper.operands import mask_map
from unattn.kernels.hopper.params import NO_MAP, QUEUE_BYTES, QUEUES, pack_sequences, source_and_switches
from unattn.kernels.hopper.variants import BackwardTiling, Tiling, Work
from unattn.problem import Inputs, Problem


class Program:
    def __init__(self, cubin: bytes, work: Work, tiling: Tiling, device: int) -> None:
        module = Module(cubin, device)
        threads = 128 * (1 + tiling.consumers)
        if isinstance(tiling, BackwardTiling):
            self.before = Kernel(module, "unattn_prepare_backward", 2 * tiling.block_q)
            self.main = Kernel(module, "unattn_backward", threads, tiling.shared_bytes(work))
            self.after = Kernel(module, "unattn_finish_backward", 2 * tiling.block_q)
        else:
            self.main = Kernel(module, "unattn_forward", threads, tiling.shared_bytes(work))
            self.after = Kernel(module, "unattn_combine", 128)
        self._device = device
        self._first_queue = module.address_of("unattn_queues")
        self._queue_numbers = itertools.count()
        self._queue_of_stream: dict[int, int] = {}

    def queue(self, stream: int) -> tuple[int, Tensor | None]:
        """The address of a queue that no kernel running at the same time can have, and the tensor that holds it."""
        # A graph may be replayed on any stream, so it gets a queue of its own.
        if not torch._C._cuda_isCurrentStreamCapturing():
            number = self._queue_of_stream.get(stream)
            if number is None:
                number = self._queue_of_stream.setdefault(stream, next(self._queue_numbers))
            if number < QUEUES:
                return self._first_queue + QUEUE_BYTES * number, None
        queue = torch.zeros(QUEUE_BYTES, dtype=torch.uint8, device=self._device)
        return queue.data_ptr(), queue


@functools.cache
def load_programs(work: Work, tilings: tuple[Tiling, ...], device: int) -> dict[Tiling, Program]:
    """Every tiling that some length may choose is loaded at once, so that no later call has to wait for one."""
    with ThreadPoolExecutor() as threads:
        cubins = list(threads.map(lambda tiling: cached_cubin(*source_and_switches(work, tiling)), tilings))
    return {tiling: Program(cubin, work, tiling, device) for tiling, cubin in zip(tilings, cubins, strict=True)}


class SequenceParams:
    """Packs the mask's map and the section of Params that describes sequences and biases."""

    def __init__(self, problem: Problem, block_q: int) -> None:
        self._problem, self._block_q = problem, block_q
        is_plain = problem.q.form == problem.kv.form == "dense" and problem.mask is None and not problem.alibi
        self.constant = NO_MAP + pack_sequences(problem) if is_plain else b""

    def __call__(self, inputs: Inputs) -> tuple[bytes, Inputs]:
        """Also returns the tensors that the bytes point to, which must outlive the launch."""
        if self.constant:
            return self.constant, inputs
        encoded = NO_MAP
        if inputs.alibi is not None:
            inputs = inputs._replace(alibi=inputs.alibi.contiguous())
        if inputs.mask is not None and inputs.mask.shape[2] > 1:
            encoded, mask = mask_map(inputs.mask, self._block_q)
            inputs = inputs._replace(mask=mask)
        return encoded + pack_sequences(self._problem, inputs), inputs
