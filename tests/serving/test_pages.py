import itertools
import math

import pytest
import torch

import unattn
from tests.harness.call import Call
from tests.harness.case import Case
from tests.harness.doubles import Double
from tests.harness.targets import DEVICE, DTYPE, built_in
from unattn.problem import FEATURES

PAGED = Case((3, 0, 1, 20), (150, 70, 33, 91), "packed", "paged", dtype=DTYPE, heads_kv=2, grad=False)
BANDS = {
    "wide": {"window": (40, 0)},
    "narrow": {"window": (3, 0)},
    "top-left": {"causal": True, "align": "top_left"},
    "on the device": {"window": (40, 5), "lengths_as": "bounded"},
}


def spoil_unseen_pages(call, entries):
    """Fills the pages that no query's window reaches with NaN, and gives their entries these values."""
    case, table, junk = call.case, call.kwargs["page_table"], itertools.cycle(entries)
    for row, q_len, kv_len in zip(table, case.q_lens, case.kv_lens, strict=True):
        seen = range(q_len) if case.align == "top_left" else range(kv_len - q_len - case.window[0], kv_len)
        for entry in range(math.ceil(kv_len / case.page_size)):
            if not (q_len and entry * case.page_size < seen.stop and seen.start < (entry + 1) * case.page_size):
                call.key[row[entry]] = call.value[row[entry]] = math.nan
                row[entry] = next(junk) if entries else row[entry]


@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("entries", [(), (-1, 2**30)], ids=["kept", "wild"])
def test_pages_outside_the_window_may_hold_anything(target, band, entries):
    case = PAGED.but(**BANDS[band])
    target.require(case)
    call = Call(case, DEVICE, wild_padding=not (target.kernel and target.kernel.reads_padding))
    with target.alone():
        expected = unattn.attention(*call.args, **call.kwargs, backend=target.name)
        spoil_unseen_pages(call, entries)
        actual = unattn.attention(*call.args, **call.kwargs, backend=target.name)
    assert expected[0].any() and all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("band", BANDS)
def test_a_plug_in_is_never_handed_such_a_page(band):
    class Reader(Double):
        def forward(self, problem, inputs):
            for index, length in enumerate(inputs.kv_lens.tolist()):
                values, table = inputs.value, inputs.page_table
                pages = values[index] if table is None else values[table[index, : math.ceil(length / 16)]].flatten(0, 1)
                assert pages[:length].isfinite().all() or not PAGED.q_lens[index]
            return super().forward(problem, inputs)

    call = Call(PAGED.but(**BANDS[band]), DEVICE)
    expected = unattn.attention(*call.args, **call.kwargs, backend="math")
    spoil_unseen_pages(call, (-1, 2**30))
    with built_in([Reader(features=FEATURES)]):
        torch.testing.assert_close(unattn.attention(*call.args, **call.kwargs, backend="double"), expected)


def test_a_wild_entry_inside_the_window_is_still_an_error():
    call = Call(PAGED.but(window=(40, 0)), DEVICE)
    call.kwargs["page_table"][0, (150 - 3 - 40) // 16] = -1
    with pytest.raises(ValueError, match=r"page_table\[0\] must name pages"):
        unattn.attention(*call.args, **call.kwargs)


@pytest.mark.parametrize("as_given", [list, torch.tensor, lambda x: torch.tensor(x, device=DEVICE, dtype=torch.int32)])
@pytest.mark.parametrize("bound", [None, 160])
def test_cumulative_lengths_describe_a_paged_cache(as_given, bound):
    call = Call(PAGED.but(causal=True), DEVICE)
    lens, options = call.kwargs.pop("seqlens_KV"), call.kwargs | {"max_seqlen_KV": bound}
    expected, _ = unattn.attention(*call.args, **options, seqlens_KV=lens)
    offsets = as_given([*itertools.accumulate(lens, initial=0)])
    for _ in range(2):
        torch.testing.assert_close(unattn.attention(*call.args, **options, cumulative_seqlen_KV=offsets)[0], expected)
        both = {"cumulative_seqlen_KV": as_given([0, 1, 2, 3, 4]), "seqlens_KV": as_given(lens)}
        torch.testing.assert_close(unattn.attention(*call.args, **options, **both)[0], expected)


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("must not be negative", {"shared_prefix": -1}),
        ("must be an int", {"shared_prefix": 2.0}),
        ("sequence 1 has 5 keys", {"shared_prefix": 6}),
        (r"page_table\[1, 0\] is 1 where an earlier row has 0", {"shared_prefix": 2}),
        ("needs page_table", {"shared_prefix": 2, "page_table": None}),
    ],
)
def test_a_prefix_that_cannot_be_shared_is_an_error(words, changes):
    cache = torch.randn(3, 8, 1, 8)
    options = {"page_table": torch.tensor([[0], [1], [-1]]), "seqlens_KV": [8, 5, 0]}
    with pytest.raises((TypeError, ValueError), match=f"shared_prefix.*{words}"):
        unattn.attention(cache[:, :1], cache, cache, **options | changes)
