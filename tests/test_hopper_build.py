"""The Hopper kernels compile cleanly, and their cache survives damage. None of this needs a GPU."""

import itertools
import re

import pytest
import torch

from unattn.kernels.hopper.params import source_and_switches
from unattn.kernels.hopper.variants import (
    FLOAT8_TILE_DIMS,
    MASK_ELEMENTS,
    SHARED_BYTES,
    TILE_DIMS,
    Work,
    backward_tilings,
    forward_tilings,
)

compiler = pytest.importorskip("unattn.kernels.cuda.compiler", reason="needs cuda-bindings")
BF16, FP16 = torch.bfloat16, torch.float16
MAIN = [*(Work(BF16, *dims) for dims in TILE_DIMS), Work(FP16, 128, 128), Work(BF16, 128, 128, is_float8=True)]
WITH_OPTIONS = [
    Work(FP16, 64, 64, has_softcap=True, has_alibi=True, has_max_logit=True, mask="KEY_MASK"),
    Work(BF16, 256, 256, has_softcap=True),
    Work(BF16, 192, 128, has_softcap=True, has_max_logit=True, mask="FULL_MASK", is_float8=True),
    Work(BF16, 128, 128, mask="FULL_MASK", mask_dtype=BF16),
    Work(FP16, 80, 80, mask="FULL_MASK", mask_dtype=torch.float32),
    Work(BF16, 192, 128, mask="FULL_MASK", mask_dtype=torch.bool),
]


@pytest.fixture(autouse=True)
def _nvrtc():
    try:
        compiler.nvrtc_version()
    except RuntimeError as error:
        pytest.skip(f"needs NVRTC: {error}")


def tilings(work):
    return [*forward_tilings(work), *itertools.chain(*() if work.is_float8 else backward_tilings(work))]


@pytest.mark.parametrize("work", MAIN + WITH_OPTIONS, ids=lambda work: "-".join(map(str, work)))
def test_compiles_without_serialising_or_spilling(work, monkeypatch):
    if compiler.nvrtc_version() >= (12, 9):  # a result from the driver's cache comes without ptxas's report
        monkeypatch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, "--no-cache"))
    for tiling in tilings(work):
        cubin, log = compiler.compile_source(*source_and_switches(work, tiling))
        assert cubin.startswith(b"\x7fELF")
        assert not re.search(r"C75\d\d|warning", log), log
        spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", log)]
        assert spills, log
        assert max(spills) <= (0 if work in MAIN else 64), (tiling, log)


def test_every_tiling_fits_in_shared_memory():
    masks = [("NO_MASK", torch.bool), *itertools.product(("KEY_MASK", "FULL_MASK"), MASK_ELEMENTS)]
    for dims, (mask, dtype) in itertools.product(TILE_DIMS, masks):
        work = Work(BF16, *dims, mask=mask, mask_dtype=dtype)
        assert all(tiling.shared_bytes(work) <= SHARED_BYTES for tiling in tilings(work))
        assert backward_tilings(work) or (mask == "FULL_MASK" and dims[0] == 256)
    for dims, (mask, dtype) in itertools.product(FLOAT8_TILE_DIMS, masks):
        work = Work(BF16, *dims, mask=mask, mask_dtype=dtype, is_float8=True)
        assert all(tiling.shared_bytes(work) <= SHARED_BYTES for tiling in tilings(work))


def test_a_compile_error_is_reported():
    source, switches = source_and_switches(MAIN[0], forward_tilings(MAIN[0])[0])
    with pytest.raises(RuntimeError, match="packs another layout"):
        compiler.compile_source(source, switches | {"PARAMS_BYTES": 64})


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """Swaps csrc/ for one tiny kernel, and lists the switches of each compilation."""
    seen, compile_source = [], compiler.compile_source
    monkeypatch.setenv("UNATTN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "_sources", lambda: {"tiny.cu": b"__global__ void f(int* x) { *x = N; }"})
    monkeypatch.setattr(compiler, "compile_source", lambda *args: seen.append(args[1]) or compile_source(*args))
    return seen


def test_the_cache_is_keyed_by_switches_source_and_compiler(compilations, monkeypatch):
    first = compiler.cached_cubin("tiny.cu", {"N": 1})
    assert compiler.cached_cubin("tiny.cu", {"N": 1}) == first
    assert len(compilations) == 1
    assert compiler.cached_cubin("tiny.cu", {"N": 2}) != first
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (99, 0))
    compiler.cached_cubin("tiny.cu", {"N": 1})
    monkeypatch.setattr(compiler, "_sources", lambda: {"tiny.cu": b"__global__ void f(int* x) { *x += N; }"})
    assert compiler.cached_cubin("tiny.cu", {"N": 1}) != first
    assert len(compilations) == 4


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:99] + b"junk" + x[103:]])
def test_a_damaged_entry_is_replaced(compilations, tmp_path, damage):
    cubin = compiler.cached_cubin("tiny.cu", {"N": 1})
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiler.cached_cubin("tiny.cu", {"N": 1}) for _ in range(2)] == [cubin, cubin]
    assert len(compilations) == 2
    assert list((tmp_path / "cache").iterdir()) == [entry]


def test_a_cache_that_cannot_be_written_costs_a_compilation(compilations, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    assert compiler.cached_cubin("tiny.cu", {"N": 1}) == compiler.cached_cubin("tiny.cu", {"N": 1})
    assert len(compilations) == 2
