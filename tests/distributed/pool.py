"""Processes that form gloo groups once, and then run whatever function they are sent."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import sys
import time
import traceback

import torch
import torch.distributed as dist

TIMEOUT = 120
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
groups = {}  # in a worker: its group of each size


class Pool:
    def __init__(self, folder, size):
        self._folder, self._size, self._starts = folder, size, 0
        self._processes, self._pipes = [], []

    def run(self, ranks, function, *args, **kwargs):
        """What `function` returns on each of the last `ranks` workers, whose ranks in their group are thus shifted."""
        if not self._processes:
            self._start()
        pipes, results = self._pipes[-ranks:], {}
        try:
            for pipe in pipes:
                pipe.send((function, args, kwargs))
            deadline = time.monotonic() + 2 * TIMEOUT
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
                assert ready, "the workers did not answer in time"
                for pipe in ready:
                    results[pipe], failure = pipe.recv()
                    assert failure is None, f"on rank {pipes.index(pipe)}:\n{failure}"
        except BaseException:
            self.close()  # the others may be stuck in a collective
            raise
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._starts += 1
        store = self._folder / f"store-{self._starts}"
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            self._processes.append(context.Process(target=_serve, args=(theirs, rank, self._size, store), daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()


def _serve(pipe, rank, size, store):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=size, timeout=timeout)
    groups[size] = None
    for count in range(1, size):
        for first in range(size % count, size, count):
            group = dist.new_group(list(range(first, first + count)), timeout)
            if first <= rank < first + count:
                groups[count] = group
    while True:
        function, args, kwargs = pipe.recv()
        try:
            pipe.send((function(*args, **kwargs), None))
        except BaseException:  # pytest's failures are not Exceptions
            pipe.send((None, traceback.format_exc()))
        torch.cuda.empty_cache()  # other tests need the room
