"""A compiled variant on one GPU, and what both passes do to launch it."""

import functools
import itertools

import torch
from torch import Tensor

from unattn.device import describe_device
from unattn.kernels.cuda.compiler import cached_cubin
from unattn.kernels.cuda.driver import Kernel, Module
from unattn.kernels.hopper.operands import mask_map
from unattn.kernels.hopper.params import NO_MAP, QUEUES, pack_sequences
from unattn.kernels.hopper.variants import SHARED_BYTES, BackwardTiling, Tiling, Work, source_and_switches
from unattn.problem import Inputs, Problem

_QUEUE_BYTES = 8


class Program:
    def __init__(self, work: Work, tiling: Tiling, device: int) -> None:
        module = Module(cached_cubin(*source_and_switches(work, tiling)), device)
        threads = 128 * (1 + tiling.consumers)
        if isinstance(tiling, BackwardTiling):
            self.before = Kernel(module, "unattn_prepare_backward", 2 * tiling.block_q)
            self.main = Kernel(module, "unattn_backward", threads, SHARED_BYTES)
            self.after = Kernel(module, "unattn_finish_backward", 2 * tiling.block_q)
        else:
            self.main = Kernel(module, "unattn_forward", threads, SHARED_BYTES)
            self.after = Kernel(module, "unattn_combine", 128)
        self.processors = describe_device(device).multiprocessors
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
                return self._first_queue + _QUEUE_BYTES * number, None
        queue = torch.zeros(_QUEUE_BYTES, dtype=torch.uint8, device=self._device)
        return queue.data_ptr(), queue


load_program = functools.cache(Program)


class SequenceParams:
    """Packs the mask's map and the section of Params that describes sequences and biases."""

    def __init__(self, problem: Problem, block_q: int) -> None:
        self._problem, self._block_q = problem, block_q
        is_plain = problem.q.form == problem.kv.form == "dense" and problem.mask is None and not problem.alibi
        self._constant = NO_MAP + pack_sequences(problem) if is_plain else b""

    def __call__(self, inputs: Inputs) -> tuple[bytes, Inputs]:
        """Also returns the tensors that the bytes point to, which must outlive the launch."""
        if self._constant:
            return self._constant, inputs
        encoded = NO_MAP
        if inputs.alibi is not None:
            inputs = inputs._replace(alibi=inputs.alibi.contiguous())
        if inputs.mask is not None and inputs.mask.shape[2] > 1:
            encoded, mask = mask_map(inputs.mask, self._block_q)
            inputs = inputs._replace(mask=mask)
        return encoded + pack_sequences(self._problem, inputs), inputs
