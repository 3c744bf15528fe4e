"""Seeded random score and mask functions, as Python source over a few captured tensors."""

import random

import torch
import torch.nn.functional as F

SIZE = 11  # of every captured axis

_INTEGERS = (
    *("{i} + {i}", "{i} - {i}", "{i} - {n}", "{n} - {i}", "{i} * {n}", "-{i}", "abs({i})", "{i} // {d}", "{i} % {d}"),
    *("{i} // ({i} % 5 + 1)", "torch.div({i}, {d}, rounding_mode='trunc')", "torch.fmod({i}, {d})", "~{i}"),
    *("{i}.clamp({n}, 40)", "torch.clamp({i}, max={n})", "torch.minimum({i}, {i})", "torch.max({i}, {i})"),
    *("{i} & {n}", "{i} | {i}", "{i} ^ {i}", "{i} >> 2", "{i} << 3", "1 << ({i} % 40)", "({i} % 7) ** 2", "{i}.sign()"),
    *("torch.where({b}, {i}, {n})", "{b}.long()", "longs[{x}]", "ints[{x}].long()", "bytes_[{x}] + {i}"),
    *("({i} * 6364136223846793005) >> 58", "({i} * 37).to(torch.int8).long()", "({i} / 4).floor().long()"),
)
_BOOLS = (
    *("{i} < {i}", "{i} <= {n}", "{i} >= {i}", "{n} > {i}", "{i} == {i}", "{i} != {n}", "{b} & {b}", "{b} | {b}"),
    *("{b} ^ {b}", "~{b}", "torch.logical_and({b}, {i})", "{b}.logical_not()", "flags[{x}, {x}]"),
    *("torch.where({b}, {b}, {b})", "{b} & q.new_ones((), dtype=torch.bool)", "floats[{x}] - floats[{x}] < 0.25"),
    *("{i} * 0.25 > {i} / 8", "halves[{x}] > 0.1", "{i}.bool()"),
)
_FLOATS = (
    *("{f} + {f}", "{f} - {r}", "{r} - {f}", "{f} * {f}", "{f} / {r}", "{f} / ({f}.abs() + 1)", "-{f}", "abs({f})"),
    *("torch.tanh({f})", "{f}.sigmoid()", "F.relu({f})", "F.gelu({f})", "F.gelu({f}, approximate='tanh')"),
    *("F.silu({f})", "F.softplus({f})", "F.leaky_relu({f}, 0.2)", "F.elu({f})", "F.logsigmoid({f})", "{f}.erf()"),
    *(
        "torch.exp(-{f}.abs())",
        "torch.exp2({f}.sin())",
        "2 ** {f}.cos()",
        "({f}.square() + 1).log()",
        "{f}.tanh() ** 3",
    ),
    *("({f} * {f}).abs().log1p()", "({f}.abs() + 1).sqrt()", "({f}.abs() + 1).rsqrt()", "({f}.abs() + 2).log2()"),
    *("({f}.abs() + 1) ** -0.7", "{f}.clamp(-0.5, 0.8)", "torch.maximum({f}, {f})", "torch.where({b}, {f}, {r})"),
    *("{f}.masked_fill({b}, {r})", "{f}.where({b}, {f})", "{f} * ({i} % 5) / 4", "{f} + {b}", "{f}.detach() * {f}"),
    *("{f} + floats[{x}]", "{f} * table[{x}, {x}]", "{f} + table[{x}, h]", "{f} * scalar", "{f} + halves[{x}]"),
    *(
        "{f} + ({i} % 9 - 4.5) // 2",
        "{f} + ({i} * 0.5) % -1.5",
        "{f} + ({i} % 9 / 2).round() / 4",
        "{f}.tanh().expm1()",
    ),
)


def draw_captures(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    longs, floats = torch.randint(-9, 30, (SIZE,), generator=generator), torch.randn(SIZE, generator=generator)
    table = torch.randn(SIZE, SIZE, generator=generator)
    captures = {"longs": longs, "ints": longs.flip(0).int(), "bytes_": longs.to(torch.uint8), "flags": table > 0}
    captures |= {"floats": floats, "halves": floats.flip(0).half(), "table": table.T, "scalar": torch.tensor(0.7)}
    return {name: x.to(device) for name, x in captures.items()}


def draw_source(seed, argument):
    rng = random.Random(f"{argument} {seed}")

    class Holes(dict):
        def __getitem__(self, kind):
            return expression(kind, self.get("depth") - 1)

    def expression(kind, depth):
        if kind in "ndr":
            return f"({rng.choice({'n': range(-9, 33), 'd': (-7, 2, 3, 16, 50), 'r': (-1.5, 0.3, 2.0)}[kind])})"
        if kind == "x":  # negative indices wrap
            return f"{expression('i', depth)} % {2 * SIZE} - {SIZE}"
        if depth <= 0 or (depth < 3 and rng.random() < 0.15):
            leaves = {
                "i": ("q", "kv", "q", "kv", "(q - kv)", "h", "b"),
                "b": ("(q >= kv)", "(kv < 20)"),
                "f": ("score",),
            }
            return rng.choice(leaves[kind])
        return f"({rng.choice({'i': _INTEGERS, 'b': _BOOLS, 'f': _FLOATS}[kind]).format_map(Holes(depth=depth))})"

    if argument == "score_mod":
        return f"lambda score, b, h, q, kv: 4 * torch.tanh({expression('f', 4)} / 4) + score / 2"
    return f"lambda b, h, q, kv: {expression('b', 4)}"


def function_of(source, captures):
    return eval(source, {"torch": torch, "F": F, **captures})
