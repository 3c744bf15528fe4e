"""Whether a copy kernel on another stream, as NCCL's is, runs beside `hopper`: with and without an SM margin."""

import argparse
import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from unattn.dispatch.plan import plan_for
from unattn.distributed.link import SM_MARGIN
from unattn.frontend.attention import DEFAULTS
from unattn.frontend.call import read_named_call
from unattn.ops.normalise import normalise
from unattn.timing import time_calls

Call = Callable[[], object]
_BLOCK = 16384


@triton.jit
def _copy(source, target, size, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    for start in range(tl.program_id(0) * BLOCK, size, tl.num_programs(0) * BLOCK):
        places = start + tl.arange(0, BLOCK)
        tl.store(target + places, tl.load(source + places))


def copy_on_few_multiprocessors(mebibytes: int) -> Call:
    source, target = torch.zeros(2, mebibytes << 18, dtype=torch.int32, device="cuda")
    return lambda: _copy[(SM_MARGIN,)](source, target, len(source), _BLOCK, num_warps=16)


def passes(query: Tensor, key: Tensor, sm_margin: int) -> dict[str, Call]:
    call = read_named_call(DEFAULTS | {"query": query.requires_grad_(), "key": key, "value": key})
    problem, inputs = normalise(call.inputs, call.options)
    plan = plan_for(problem._replace(sm_margin=sm_margin), "hopper")
    outputs = plan.forward(inputs)
    return {
        "forward": functools.partial(plan.forward, inputs),
        "backward": functools.partial(plan.backward, inputs, outputs, torch.randn_like(outputs.out), None),
    }


def together(first: Call, second: Call, stream: torch.cuda.Stream) -> None:
    """`second` starts a little later, on `stream`."""
    stream.wait_stream(current := torch.cuda.current_stream())
    first()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000)
        second()
    current.wait_stream(stream)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.overlap", description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--mebibytes", type=int, default=384, help="that the copy moves")
    arguments = parser.parse_args()
    query, key = (
        torch.randn(1, arguments.tokens, heads, 128, dtype=torch.bfloat16, device="cuda") for heads in (32, 8)
    )
    copy, stream = copy_on_few_multiprocessors(arguments.mebibytes), torch.cuda.Stream()
    calls: dict[str, Call] = {"the copy alone": copy}
    for sm_margin in (0, SM_MARGIN):
        for which, attend in passes(query, key, sm_margin).items():
            name = f"{which}, {sm_margin} multiprocessors left free"
            calls[f"{name}, alone"] = attend
            calls[f"{name}, then the copy"] = functools.partial(together, attend, copy, stream)
            calls[f"{name}, after the copy began"] = functools.partial(together, copy, attend, stream)
    for call in calls.values():
        call()
    for name, microseconds in time_calls(calls, query.device).items():
        print(f"{name:60}{microseconds / 1000:8.2f} ms")


if __name__ == "__main__":
    main()
