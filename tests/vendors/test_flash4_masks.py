"""The real CuTe DSL computes a translated mask as torch does. It compiles for the host, so this needs no GPU."""

import pytest
import torch

from tests.harness.random_functions import draw_captures, draw_source, function_of
from unattn.backends.vendors import flash4_masks
from unattn.frontend.attention import DEFAULTS
from unattn.frontend.call import read_named_call
from unattn.ops.normalise import describe

pytest.importorskip("flash_attn.cute.interface", reason="needs flash-attn-4")
import cutlass
from cutlass import cute
from flash_attn.cute.utils import scalar_to_ssa

SEQUENCE, HEAD, QUERIES, KEYS = 1, 2, 37, 45
OF_BOOLS = "lambda b, h, q, kv: torch.maximum((q % 2 == 0) < (kv % 3 == 0), torch.minimum(flags[q % 11, 3], kv > 9))"


def computed_by_cute(mask_mod, aux_tensors, aux_scalars):
    @cute.jit
    def fill(out, tensors, scalars):
        for q in range(QUERIES):
            for kv in range(KEYS):
                indices = [scalar_to_ssa(cutlass.Int32(x), cutlass.Int32) for x in (SEQUENCE, HEAD, q, kv)]
                out[q, kv] = cutlass.Int32(mask_mod(*indices, None, tensors, scalars)[0])

    out = torch.full((QUERIES, KEYS), -1, dtype=torch.int32)
    fill(cute.runtime.from_dlpack(out), aux_tensors and list(map(cute.runtime.from_dlpack, aux_tensors)), aux_scalars)
    return out


def test_random_masks_within_a_band(request):
    query, key, tested = torch.empty(2, QUERIES, 3, 8), torch.empty(2, KEYS, 3, 8), 0
    b, h, q, kv = torch.broadcast_tensors(
        *map(torch.tensor, (SEQUENCE, HEAD, [[x] for x in range(QUERIES)], range(KEYS)))
    )
    sources = [OF_BOOLS, *(draw_source(seed, "mask_mod") for seed in range(request.config.getoption("sweep")))]
    for number, source in enumerate(sources):
        function, window = function_of(source, draw_captures()), (20, 9) if number % 2 else None
        given = dict(query=query, key=key, value=key, mask_mod=function, window_size=window, causal_type="bottom_right")
        inputs, options, _ = read_named_call(DEFAULTS | given)
        mask = (problem := describe(inputs, options)).mods and problem.mods.mask
        if mask and flash4_masks.can_translate(mask.graph):
            distance = kv - q - (KEYS - QUERIES)
            right = function(b, h, q, kv) & (window is None or (distance >= -20) & (distance <= 9))
            got = computed_by_cute(**flash4_masks.mask_arguments(problem, mask.graph, inputs.captures))
            assert torch.equal(got, right.int()), source
            tested += 1
    assert tested > len(sources) / 4
