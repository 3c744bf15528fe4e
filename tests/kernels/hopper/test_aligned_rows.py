"""The copy of a mask that TMA cannot address."""

import itertools

import pytest
import torch

import unattn
from tests.harness.targets import DEVICE

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not unattn.is_hopper(), reason="needs a Hopper GPU")]
aligned_rows = pytest.importorskip("unattn.kernels.cuda.sm90.aligned_rows", reason="needs cuda-bindings")
VIEWS = {
    "contiguous": lambda x: x,
    "some-keys": lambda x: x[..., 1:],
    "some-queries": lambda x: x[:, :, 1::2],
    "heads-outermost": lambda x: x.transpose(0, 1),
    "repeated-row": lambda x: x[:, :, -1:].expand_as(x),
    "transposed": lambda x: x.mT,
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32], ids=str)
def test_rows_of_any_start_and_length_are_copied_exactly(dtype, view):
    for skipped, keys in itertools.product(range(4), (2, 3, 15, 16, 17, 77, 100, 1030)):
        storage = torch.randint(1, 256, ((skipped + 30 * keys) * dtype.itemsize,), dtype=torch.uint8, device=DEVICE)
        mask = VIEWS[view](storage.view(dtype)[skipped:].view(2, 3, 5, keys))
        copy = aligned_rows.with_aligned_rows(mask)
        assert torch.equal(copy, mask)
        assert copy.stride(3) == 1 and not any(stride * dtype.itemsize % 16 for stride in copy.stride()[:3])
