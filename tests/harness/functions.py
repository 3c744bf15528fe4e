"""Score and mask functions by name. Each takes the captured tensors first, and also works on broadcast indices."""

import math

import torch
import torch.nn.functional as F

REACH = 20
LEARNED = {
    "relative": ("table",),
    "twice": ("table", "gain"),
    "two_biases": ("pair", "by_key"),
    "gated": ("by_query", "temperature"),
}


def draw_captures(generator, sequences, heads, queries, keys):
    longest = max(queries, keys, 1)
    sequences, queries, keys = max(sequences, 1), max(queries, 1), max(keys, 1)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def integers(high, *shape):
        return torch.randint(high, shape, generator=generator)

    return {
        "table": normal(heads, 2 * REACH + 1),
        "gain": normal(heads).abs() + 0.5,
        "temperature": torch.tensor(0.75),
        "pair": normal(heads, keys, queries).mT,
        "by_key": normal(sequences, keys).bfloat16(),
        "by_query": normal(sequences, queries),
        "prefix": integers(longest, sequences).int(),
        "ids": (torch.rand(sequences, longest, generator=generator) < 4 / longest).cumsum(1),
        "times": torch.rand(longest, generator=generator).cumsum(0),
        "is_global": integers(50, longest) == 0,
    }


SCORE_MODS = {
    "relative": lambda t, s, b, h, q, kv: s + t["table"][h, (q - kv).clamp(-REACH, REACH) + REACH],
    "twice": lambda t, s, b, h, q, kv: t["gain"][h] * s + t["table"][h, (kv - q) % 7] * t["table"][0, -1 - q // 64 % 3],
    "two_biases": lambda t, s, b, h, q, kv: s + t["pair"][h, q, kv] + t["by_key"][b, kv],
    "gated": lambda t, s, b, h, q, kv: F.silu(s / t["temperature"]) * torch.sigmoid(t["by_query"][b, q]),
    "capped": lambda t, s, b, h, q, kv: 2 * torch.tanh(s / 2) - torch.exp2(-(h + 1) / 2) * abs(q - kv) / 64,
    "hiding": lambda t, s, b, h, q, kv: torch.where((q + 2 * kv + h) % 5 < 3, s, -math.inf),
    "nan_if_later": lambda t, s, b, h, q, kv: s * (1 + torch.sqrt((q - kv).float()) / 32),  # goes with "causal"
}
MASK_MODS = {
    "causal": lambda t, b, h, q, kv: q >= kv,
    "strict_window": lambda t, b, h, q, kv: (kv < q) & ~(q - kv > 40),
    "prefix": lambda t, b, h, q, kv: (kv <= q) | (kv < t["prefix"][b]),
    "documents": lambda t, b, h, q, kv: (t["ids"][b, q] == t["ids"][b, kv]) & (q >= kv),
    "streaming": lambda t, b, h, q, kv: (kv <= q) & ((q - kv < 70) | (kv < 4)),
    "by_head": lambda t, b, h, q, kv: ((kv - q) // 100 % 3 == h % 3) | t["is_global"][q],
    "times": lambda t, b, h, q, kv: (t["times"][q] - t["times"][kv]).abs() < 30.5,
    "by_token": lambda t, b, h, q, kv: (t["by_key"][b, kv] < 1) & (t["by_query"][b, q] < 1) & ((q + kv) % 7 > 0),
    "nothing": lambda t, b, h, q, kv: q + kv < 0,
}
