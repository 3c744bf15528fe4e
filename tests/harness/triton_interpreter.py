"""Runs our Triton kernels on a CPU: `pytest -p tests.harness.triton_interpreter --backend triton`."""

import dataclasses
import os
import zlib

os.environ["TRITON_INTERPRET"] = "1"
ALWAYS_KEPT = ("float16", "dropout-causal", "everything")
COSTLY, THINNING = ("latent", "triton-wide-", "triton-indices-"), 3  # these take far longer, so fewer are kept


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, help="keep about one conformance case in this many")


def pytest_configure(config):
    # numpy warns of the infinities that a softmax relies on.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton")
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:numpy")
    _skip_repeated_work()
    _accept_integer_masks()
    _round_rows_alike()


def pytest_collection_modifyitems(config, items):
    def is_sampled(name):
        one_in, number = config.getoption("one_in"), zlib.crc32(name.encode())
        if one_in > 1 and any(word in name for word in COSTLY):
            return number % (THINNING * one_in) == 0
        return number % one_in == 0 or any(word in name for word in ALWAYS_KEPT)

    items[:] = [item for item in items if item.originalname != "test_case" or is_sampled(item.name)]


def _accept_integer_masks():
    """Triton 3.9's interpreter makes some masks as integers, and then refuses to load or store with them."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def as_bools(mask):
        return TensorHandle(mask.data.astype(bool), mask.dtype)

    def load_with_bools(builder, pointers, mask, *args, **kwargs):
        return load(builder, pointers, as_bools(mask), *args, **kwargs)

    def store_with_bools(builder, pointers, value, mask, *args, **kwargs):
        return store(builder, pointers, value, as_bools(mask), *args, **kwargs)

    InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store = load_with_bools, store_with_bools


def _round_rows_alike():
    """BLAS rounds a row of a product by its place in the tile, and a GPU does not. Summing in float64 hides that."""
    from triton.language import float64
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot = InterpreterBuilder.create_dot

    def dot_in_float64(builder, left, right, addend, *args):
        wide = dot(builder, left, right, TensorHandle(addend.data.astype("float64"), float64), *args)
        return TensorHandle(wide.data.astype(addend.data.dtype), addend.dtype.scalar)

    InterpreterBuilder.create_dot = dot_in_float64


def _skip_repeated_work():
    """The interpreter spends most of its time on re-patching triton.language, and on overflow checks it discards."""
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patch_and_call, called = interpreter.InterpretedFunction.__call__, set()

    def call(function, *args, **kwargs):
        if function in called:
            return function.rewrite()(*args, **kwargs)
        called.add(function)
        return patch_and_call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
