"""What `explain` says of functions and masks: the listing, the share of tiles, and the picture."""

import functools
import io
import math
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.flex_attention import create_block_mask

import unattn
from tests.harness.random_functions import draw_captures, draw_source, function_of
from tests.harness.targets import DEVICE
from unattn.dispatch.masks import survey
from unattn.dispatch.masks.visibility import Visibility

QUERIES, KEYS = 300, 520


def explain(queries=QUERIES, keys=KEYS, batch=2, device=DEVICE, **options):
    query, key = (torch.zeros(8, device=device).expand(batch, length, 2, 8) for length in (queries, keys))
    return unattn.explain(query, key, key, backend="math", **options)


def seen_by_attention(**options):
    """[2, 2, QUERIES, KEYS]. With equal scores and one-hot values, the output is positive where a key is visible."""
    query, key = (torch.zeros(2, length, 2, 8, device=DEVICE) for length in (QUERIES, KEYS))
    value = torch.eye(KEYS, device=DEVICE)[None, :, None].expand(2, -1, 2, -1)
    return unattn.attention(query, key, value, backend="math", **options).transpose(1, 2) > 0


def some_and_all(visible, *size):
    some, not_all = (F.max_pool2d(x.float().flatten(0, 1), size, ceil_mode=True) > 0 for x in (visible, ~visible))
    return some, ~not_all


def one_pair(dtype):
    """It lies between the probes."""
    mask = torch.zeros(2, 1, QUERIES, KEYS, dtype=torch.bool, device=DEVICE)
    mask[1, 0, 131, 261], mask[0, 0, :128], mask[0, 0, 5, 5] = True, True, False
    return mask if dtype == torch.bool else torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf)


def random_mask(seed):
    return {"mask_mod": function_of(draw_source(seed, "mask_mod"), draw_captures(DEVICE))}


IDS, CHOSEN = torch.arange(KEYS, device=DEVICE) // 200, torch.arange(QUERIES, device=DEVICE).view(-1, 1) * 2
CALLS = {
    "nothing": lambda: {},
    "window": lambda: {"window_size": (150, 20), "causal_type": "bottom_right"},
    "lengths": lambda: {
        "seqlens_Q": [300, 90], "seqlens_KV": torch.tensor([130, 400]), "is_causal": True, "causal_type": "bottom_right"
    },
    "key mask": lambda: {"attn_mask": (IDS > 0).expand(2, 2, QUERIES, KEYS)},
    "bool mask": lambda: {"attn_mask": one_pair(torch.bool)},
    "float mask": lambda: {"attn_mask": one_pair(torch.float16)},
    "documents": lambda: {"mask_mod": lambda b, h, q, kv: (IDS[q] == IDS[kv]) & (kv <= q + 140)},
    "one pair": lambda: {"mask_mod": lambda b, h, q, kv: (q * kv == 131 * 263) ^ (h == b)},
    "replayed": lambda: {"mask_mod": lambda b, h, q, kv: (CHOSEN[q] + h >= kv).any(), "seqlens_KV": [520, 100]},
    "blocks": lambda: {"block_mask": torch.rand(2, 7, 6, device=DEVICE) < 0.2, "block_size": (48, 100)},
    "BlockMask": lambda: {"block_mask": create_block_mask(lambda b, h, q, kv: kv <= q, 1, 1, QUERIES, KEYS, DEVICE)},
    **{f"random {seed}": functools.partial(random_mask, seed) for seed in range(12)},
}  # fmt: skip


@pytest.mark.parametrize("name", CALLS)
def test_tiles_and_cells_are_those_that_attention_uses(name):
    options = CALLS[name]()
    explanation, visible = explain(**options), seen_by_attention(**options)
    some, every = some_and_all(visible, 128, 128)
    assert explanation._tiles == pytest.approx(((~some).float().mean().item(), every.float().mean().item()))
    assert explanation.skipped_share == explanation._tiles.hidden
    for cell in ((1, 1), (16, 32), (256, 64)):
        shares = survey.share_visible(explanation._visibility, 1, 0, cell)
        some, every = (x[2].cpu() for x in some_and_all(visible, *cell))
        assert torch.equal(shares > 0, some) and torch.equal(shares == 1, every)


def test_packed_sequences_count_as_long_as_the_longest():
    offsets = torch.tensor([0, 256, 256, 384], device=DEVICE)
    explanation = explain(384, 384, 1, cumulative_seqlen_Q=offsets, max_seqlen_Q=384, is_causal=True)
    assert explanation.skipped_share == 8 / 12
    assert explain(0).skipped_share == explain(batch=0).skipped_share == 0


def test_a_long_sequence_is_not_computed_pair_by_pair(monkeypatch):
    pairs, of_pairs = [], Visibility.of_pairs
    monkeypatch.setattr(Visibility, "of_pairs", lambda *x: pairs.append((got := of_pairs(*x)).numel()) or got)
    explanation = explain(2**17, 2**17, mask_mod=lambda b, h, q, kv: (kv <= q) & ((q - kv < 1024) | (kv < 64)))
    assert not pairs  # until it is asked
    assert explanation.skipped_share == 1 - (sum(range(1, 10)) + 10 * (1024 - 9)) / 1024**2
    assert 0 < sum(pairs) < 2**20


def test_the_listing():
    table, ids = torch.zeros(2, 9, device=DEVICE, requires_grad=True), IDS.int()
    explanation = explain(
        score_mod=lambda s, b, h, q, kv: torch.tanh(s / 30) - (table[h, q - kv] - table[h, q - kv] * 2),
        mask_mod=lambda b, h, q, kv: (q >= kv) & ((ids[q] == ids[kv]) | ((kv < 4) & (q % 2 == h))),
    )
    assert str(explanation).splitlines()[-7:-1] == [
        "score_mod: tanh(score / 30) - (x0 - x0 * 2), where",
        "    x0 = tensor0[h, q - kv]",
        "mask: (tensor1[q] == tensor1[kv]) | ((kv < 4) & (q % 2 == h))",
        "band: part of the mask runs as is_causal",
        "tensor0: float32 [2, 9], gets a gradient",
        "tensor1: int32 [520]",
    ]
    assert "all of the mask runs as window_size=(8, 8)" in str(explain(mask_mod=lambda b, h, q, kv: abs(q - kv) < 9))
    assert "cannot compile torch.atan" in str(explain(score_mod=lambda s, b, h, q, kv: torch.atan(s)))
    assert "__add__ on more than a scalar" in str(explain(**CALLS["replayed"]()))
    assert "mask: block_mask[b, h, q // 48, kv // 100]" in str(explain(**CALLS["blocks"]()))
    assert "20.0% are hidden and can be skipped, 60.0% are full" in str(explain(**CALLS["key mask"]()))
    assert "tiles" not in str(explain())


def test_a_band_that_is_aligned_otherwise_stays_in_the_mask():
    text = str(explain(mask_mod=lambda b, h, q, kv: kv <= q, is_causal=True, causal_type="bottom_right"))
    assert "mask: kv <= q" in text and "band:" not in text


def test_a_long_function_is_cut_short():
    def score_mod(score, b, h, q, kv):
        for _ in range(60):
            score = torch.tanh(score) * score + 1
        return score

    assert re.search(r"\.\.\. and \d\d more", text := str(explain(score_mod=score_mod))) and text.count("\n") < 20


def test_tensors_without_values_have_no_share():
    on_meta = explain(device="meta", mask_mod=lambda b, h, q, kv: kv % 2 == 0)
    assert on_meta.skipped_share is None and "mask: kv % 2 == 0" in str(on_meta)
    with pytest.raises(ValueError, match="meta or fake"):
        on_meta.mask()
    with FakeTensorMode():
        assert explain(device="cpu").skipped_share is None


def test_the_text(monkeypatch):
    picture = explain(4, 4, is_causal=True, seqlens_Q=[4, 3], mask_mod=lambda b, h, q, kv: kv != h).mask(-1, head=1)
    assert str(picture).splitlines()[:-1] == [
        "sequence 1, head 1: 4 queries down, 4 keys across",
        *("0 ██······", "1 ██······", "2 ██··██··", "3 ········"),
    ]
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert "2 ##..##.." in str(picture) and str(picture).isascii()


@pytest.mark.parametrize("queries, keys", [(100_000, 100_000), (1, 70_001), (999, 40)])
def test_the_text_fits_the_terminal(queries, keys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80"), monkeypatch.setenv("LINES", "24")
    lines = str(explain(queries, keys, mask_mod=lambda b, h, q, kv: kv == 33).mask()).splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80
    assert all(line.count("·") == len(line.split()[1]) - 2 for line in lines[1:-1])  # one key still shows


def test_the_image(tmp_path, monkeypatch):
    imread = pytest.importorskip("matplotlib.image", reason="needs matplotlib").imread
    picture = explain(KEYS, KEYS, is_causal=True).mask()
    picture.save(tmp_path / "mask.png")
    pixels = imread(tmp_path / "mask.png")[..., 0]
    assert pixels[500, 200] < 0.1 and pixels[200, 500] > 0.9
    assert picture._repr_png_().startswith(b"\x89PNG")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert picture._repr_png_() is None
    with pytest.raises(ImportError, match="pip install matplotlib"):
        picture.save(tmp_path / "mask.png")


def test_a_picture_of_nothing_is_refused():
    with pytest.raises(ValueError, match="sequence must be one of the call's 2"):
        explain().mask(2)
    with pytest.raises(TypeError, match="head must be an integer"):
        explain().mask(head=0.5)
    with pytest.raises(ValueError, match="needs a query and a key"):
        explain(0).mask()
