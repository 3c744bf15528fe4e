"""The Hopper kernels compile cleanly, and their cache survives damage. None of this needs a GPU."""

import importlib
import itertools
import re

import pytest
import torch

from unattn.kernels.cuda.sm90.params import Params, source_of
from unattn.kernels.cuda.sm90.variants import (
    FLOAT8_TILE_DIMS,
    MASK_ELEMENTS,
    SHARED_BYTES,
    TILE_DIMS,
    WIDE_BACKWARD,
    WIDE_BACKWARD_DIMS,
    WIDE_TILE_DIMS,
    Work,
    backward_tilings,
    forward_tilings,
)
from unattn.kernels.cuda.source import Source, header_of

compiler = pytest.importorskip("unattn.kernels.cuda.compiler", reason="needs cuda-bindings")
BF16, FP16 = torch.bfloat16, torch.float16
MAIN = [*(Work(BF16, *dims) for dims in TILE_DIMS), Work(FP16, 128, 128), Work(BF16, 128, 128, is_float8=True)]
WITH_OPTIONS = [
    Work(FP16, 64, 64, has_softcap=True, has_alibi=True, has_max_logit=True, mask="KEY_MASK"),
    Work(BF16, 256, 256, has_softcap=True),
    Work(BF16, 192, 128, has_softcap=True, has_max_logit=True, mask="FULL_MASK", is_float8=True),
    Work(BF16, 128, 128, mask="FULL_MASK", mask_dtype=BF16),
    Work(FP16, 80, 80, mask="FULL_MASK", mask_dtype=torch.float32),
    Work(BF16, 192, 128, mask="FULL_MASK", mask_dtype=torch.bool, has_lists=True),
    Work(BF16, 32, 32, mask="FULL_MASK", mask_dtype=BF16, has_mask_grad=True, has_dropout=True),
    Work(FP16, 128, 128, has_grid=True),
]
FOR_SERVING = [
    Work(BF16, 128, 128, balances=True, gathers=True),
    Work(BF16, 192, 128, balances=True, cache="E4M3"),
    Work(FP16, 80, 80, mask="FULL_MASK", has_lists=True, gathers=True, cache="E5M2"),
    Work(BF16, 64, 64, balances=True, gathers=True, is_invariant=True),
]
WIDE = [
    Work(BF16, 512, 512),
    Work(BF16, 576, 512, balances=True, gathers=True, cache="E4M3"),
    Work(FP16, 320, 256, has_softcap=True, has_alibi=True, has_max_logit=True, mask="FULL_MASK", has_lists=True),
    Work(BF16, 128, 128, has_indices=True, gathers=True),
]


@pytest.fixture(autouse=True)
def _nvrtc():
    try:
        compiler.nvrtc_version()
    except RuntimeError as error:
        pytest.skip(f"needs NVRTC: {error}")


def tilings(work):
    if work.is_wide:
        return [*forward_tilings(work), *WIDE_BACKWARD * ((work.dim, work.dim_v) == WIDE_BACKWARD_DIMS)]
    has_backward = not (work.is_float8 or work.balances or work.widens)
    return [*forward_tilings(work), *itertools.chain(*backward_tilings(work) if has_backward else ())]


@pytest.mark.parametrize("work", MAIN + WITH_OPTIONS + FOR_SERVING + WIDE, ids=lambda work: "-".join(map(str, work)))
def test_compiles_without_serialising_or_spilling(work, monkeypatch):
    if compiler.nvrtc_version() >= (12, 9):  # a result from the driver's cache comes without ptxas's report
        monkeypatch.setattr(compiler, "_FLAGS", (*compiler._FLAGS, "--no-cache"))
    for tiling in tilings(work):
        cubin, log = compiler.compile_source(source_of(work, tiling))
        assert cubin.startswith(b"\x7fELF")
        assert not re.search(r"C75\d\d|warning", log), log
        spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", log)]
        assert spills, log
        # The tiles are chosen with NVRTC 13.0, and other versions allocate registers less well.
        most = 384 if compiler.nvrtc_version() != (13, 0) else 0 if work in MAIN else 128
        assert max(spills) <= most, (tiling, log)


def test_the_copy_of_a_mask_compiles():
    aligned_rows = importlib.import_module("unattn.kernels.cuda.sm90.aligned_rows")
    cubin, log = compiler.compile_source(aligned_rows.SOURCE)
    assert cubin.startswith(b"\x7fELF") and "warning" not in log, log


def test_every_tiling_fits_in_shared_memory():
    masks = [("NO_MASK", torch.bool), *itertools.product(("KEY_MASK", "FULL_MASK"), MASK_ELEMENTS)]
    for dims, (mask, dtype) in itertools.product(TILE_DIMS, masks):
        work = Work(BF16, *dims, mask=mask, mask_dtype=dtype)
        assert all(tiling.shared_bytes(work) <= SHARED_BYTES for tiling in tilings(work))
        assert backward_tilings(work) or (mask == "FULL_MASK" and dims[0] == 256)
    for dims, (mask, dtype) in itertools.product(FLOAT8_TILE_DIMS, masks):
        for float8 in ({"is_float8": True}, {"cache": "E4M3"}):
            work = Work(BF16, *dims, mask=mask, mask_dtype=dtype, **float8)
            assert all(tiling.shared_bytes(work) <= SHARED_BYTES for tiling in tilings(work))
    for work in (Work(BF16, *dims, has_indices=True) for dims in WIDE_TILE_DIMS):
        assert all(tiling.shared_bytes(work) <= SHARED_BYTES for tiling in tilings(work))


@pytest.mark.parametrize("old, new", [("  int batch;", "  int inserted, batch;"), ("  int left;", "  short left;")])
def test_a_field_that_lies_elsewhere_than_on_the_host_fails_to_compile(old, new):
    source = source_of(MAIN[0], forward_tilings(MAIN[0])[0])
    headers = dict(source.headers) | {"generated/params.cuh": header_of(Params).replace(old, new)}
    with pytest.raises(RuntimeError, match=r"the host has Params::(batch|left) elsewhere"):
        compiler.compile_source(source._replace(headers=tuple(headers.items())))


def tiny(number=1, architecture="sm_90a", operator="="):
    text = f'#include "generated.cuh"\n__global__ void f(int* x) {{ *x {operator} N; }}'
    return Source(
        "tiny.cu", architecture, (("N", number),), (("tiny.cu", text), ("generated.cuh", ""), ("unused", operator))
    )


@pytest.fixture
def compilations(monkeypatch, cache):
    """Lists the sources that are compiled."""
    seen, compile_source = [], compiler.compile_source
    monkeypatch.setattr(compiler, "compile_source", lambda source: seen.append(source) or compile_source(source))
    return seen


def test_the_cache_is_keyed_by_what_is_compiled_and_by_the_compiler(compilations, monkeypatch, caplog):
    with caplog.at_level("INFO", "unattn"):
        first = compiler.cached_cubin(tiny())
        assert compiler.cached_cubin(tiny()._replace(headers=tiny().headers[:2])) == first
    assert len(compilations) == 1 and [record.message[:16] for record in caplog.records] == ["compiled tiny.cu"]
    for other in (tiny(2), tiny(architecture="sm_80"), tiny(operator="+=")):
        assert compiler.cached_cubin(other) != first
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (99, 0))
    compiler.cached_cubin(tiny())
    assert len(compilations) == 5


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:99] + b"junk" + x[103:]])
def test_a_damaged_entry_is_replaced(compilations, tmp_path, damage):
    cubin = compiler.cached_cubin(tiny())
    (entry,) = (tmp_path / "cache").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiler.cached_cubin(tiny()) for _ in range(2)] == [cubin, cubin]
    assert len(compilations) == 2
    assert list((tmp_path / "cache").iterdir()) == [entry]


def test_a_cache_that_cannot_be_written_costs_a_compilation(compilations, tmp_path):
    (tmp_path / "cache").write_text("a file is in the way")
    assert compiler.cached_cubin(tiny()) == compiler.cached_cubin(tiny())
    assert len(compilations) == 2
