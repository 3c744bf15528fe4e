import itertools
import random

import pytest
import torch

import unattn
from tests.harness.targets import DEVICE, DTYPE
from unattn.overlap import overlap, overlaps_itself


def draw(*shape, **options):
    return torch.randn(shape, device=DEVICE, dtype=DTYPE, **options)


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd", "thd"])
@pytest.mark.parametrize("strides", ["as returned", "contiguous", "stepped", "unaligned"])
def test_it_is_filled_and_returned_by_a_first_and_a_repeated_call(layout, strides):
    shape = (3, 4, 64) if layout == "thd" else (2, 3, 4, 64)
    for _ in range(3):
        query, key, value = draw(*shape), draw(*shape), draw(*shape[:-1], 32)
        expected, expected_lse = unattn.attention(query, key, value, layout=layout, return_lse=True)
        out = {
            "as returned": torch.empty_like(expected),
            "contiguous": draw(*expected.shape),
            "stepped": draw(*shape)[..., ::2],
            "unaligned": draw(expected.numel() + 1)[1:].view(expected.shape),
        }[strides]
        version = out._version
        result, lse = unattn.attention(query, key, value, layout=layout, return_lse=True, out=out)
        assert result is out and out._version > version
        assert torch.equal(out, expected) and torch.equal(lse, expected_lse)


def test_it_may_interleave_with_the_inputs():
    query, key, value, out = draw(2, 9, 4, 2, 64).unbind(2)
    expected = unattn.attention(query, key, value)
    assert torch.equal(unattn.attention(query, key, value, out=out), expected)


BAD = {
    "be a torch.Tensor": lambda q, k, mask: [0.0],
    "shape": lambda q, k, mask: draw(2, 8, 2, 32),
    "dtype": lambda q, k, mask: q.double(),
    "device": lambda q, k, mask: q.to("meta"),
    "overlap itself": lambda q, k, mask: draw(1, 8, 2, 8).expand(q.shape),
    "it does query": lambda q, k, mask: q,
    "it does key": lambda q, k, mask: k[:, 1:],
    "it does attn_mask": lambda q, k, mask: mask.flatten()[: q.numel()].view(q.shape),
    "it requires a gradient": lambda q, k, mask: draw(*q.shape, requires_grad=True),
    "inference_mode": lambda q, k, mask: torch.inference_mode()(torch.clone)(q),
}


@pytest.mark.parametrize("words", BAD)
@pytest.mark.parametrize("earlier_calls", [0, 2])
def test_a_bad_one_is_refused_and_nothing_is_written(words, earlier_calls):
    tensors = query, key, mask = draw(2, 8, 2, 8), draw(2, 9, 2, 8), draw(2, 2, 8, 9)
    copies, options = [x.clone() for x in tensors], {"attn_mask": mask, "scale": 0.1 + earlier_calls}
    for _ in range(earlier_calls):
        unattn.attention(query, key, key, **options)
    for function in (unattn.attention, unattn.explain):
        with pytest.raises((TypeError, ValueError), match=f"out .*{words}"):
            function(query, key, key, out=BAD[words](*tensors), **options)
    assert all(map(torch.equal, tensors, copies))


def test_it_is_refused_where_an_input_needs_a_gradient():
    query, out = draw(1, 8, 2, 8, requires_grad=True), draw(1, 8, 2, 8)
    with pytest.raises(ValueError, match="an input requires a gradient"):
        unattn.attention(query, query, query, out=out)
    with torch.no_grad():
        assert torch.equal(unattn.attention(query, query, query, out=out), unattn.attention(query, query, query))


def test_it_has_the_dtype_that_autocast_gives():
    query = draw(1, 8, 2, 8).float()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = unattn.attention(query, query, query, out=torch.empty_like(query, dtype=torch.bfloat16))
        assert torch.equal(out, unattn.attention(query, query, query))


@pytest.mark.parametrize("how", ["compile", "export"])
def test_a_recorded_program_fills_it(how):
    class Layer(torch.nn.Module):
        def forward(self, query, out):
            return unattn.attention(query, query, query, is_causal=True, out=out)

    example = draw(2, 8, 2, 16), draw(2, 8, 2, 16)
    if how == "compile":
        program = torch.compile(Layer(), fullgraph=True, backend="aot_eager")
    else:
        program = torch.export.export(Layer(), example).module()
    query, out = draw(2, 8, 2, 16), draw(2, 8, 2, 16)
    result = program(query, out)
    assert torch.equal(out, unattn.attention(query, query, query, is_causal=True)) and torch.equal(result, out)


def test_overlap_is_exact():
    generator, memory, answers = random.Random(0), torch.zeros(1024, dtype=torch.uint8), set()

    def view():
        dtype, offset = generator.choice([torch.uint8, torch.int16, torch.int32]), generator.randrange(12)
        shape, strides = generator.choices(range(1, 4), k=3), generator.choices(range(16), k=3)
        indices = itertools.product(*map(range, shape))
        places = [offset + sum(i * x for i, x in zip(index, strides, strict=True)) for index in indices]
        used = [place * dtype.itemsize + byte for place in places for byte in range(dtype.itemsize)]
        return memory.view(dtype).as_strided(shape, strides, offset), used

    for _ in range(500):
        (first, first_bytes), (second, second_bytes) = view(), view()
        answer = overlap(first, second), overlaps_itself(first)
        assert answer == (bool(set(first_bytes) & set(second_bytes)), len(set(first_bytes)) < len(first_bytes))
        answers.add(answer)
    assert len(answers) == 4
