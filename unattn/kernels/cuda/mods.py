"""Prints a call's score and mask functions as the header that csrc/ includes."""

import functools
from collections.abc import Sequence

from unattn.mods.derivatives import depends_only_on_distance
from unattn.mods.emit import emit_cuda
from unattn.mods.graph import BOOL, FLOAT32, Node, constant, node
from unattn.mods.intervals import bound_mask, input_name
from unattn.mods.mods import Mods

_PAIR = "const auto [b, h, q, kv] = pair;"


@functools.lru_cache(maxsize=256)
def header_for(mods: Mods | None, backward: bool) -> str:
    """A function that is not there does nothing. The gradient of a capture follows all captures in Params."""
    lines = ["#pragma once", '#include "common/mod_operations.cuh"', "#pragma nv_diag_suppress 177, 550  // unused"]
    return "\n".join([*lines, *_score_mod(mods, backward), *_mask_mod(mods), "#pragma nv_diag_default 177, 550", ""])


def _score_mod(mods: Mods | None, backward: bool) -> list[str]:
    score, slope = node("input", FLOAT32, value="score"), constant(1, FLOAT32)
    by_load: Sequence[tuple[Node, Node]] = ()
    gradients = []
    if mods and mods.score and mods.score.graph:
        score, (slope, by_load) = mods.score.graph, mods.derivatives if backward else (slope, ())
        places = {capture: len(mods.capture_axes) + place for place, capture in enumerate(sorted(mods.differentiated))}
        for number, (load, _) in enumerate(by_load):
            lines, indices = emit_cuda(load.operands)
            address = ", ".join([f"p.captures[{places[load.value]}]", *indices])
            gradients += [f"if (load == {number}) {{", *lines, f"return element<float>({address});", "}"]
    results = {"result": score, "slope": slope} | {f"partials[{n}]": x for n, (_, x) in enumerate(by_load)}
    relative = sum(depends_only_on_distance(load) << number for number, (load, _) in enumerate(by_load))
    return [
        "struct ScoreMod {",
        f"static constexpr int LOADS = {len(by_load)};",
        f"static constexpr bool HAS_SLOPE = {int(not slope.is_constant(1))};",
        f"static DEVICE constexpr bool depends_only_on_distance(int load) {{ return {relative}ull >> load & 1; }}",
        *_function("apply", "float score, float& result, float& slope, float* partials", results),
        "static DEVICE float* gradient_of(const Params& p, int load, const Pair& pair) {",
        *(_PAIR, *gradients, "return nullptr;", "}"),
        "};",
    ]


def _mask_mod(mods: Mods | None) -> list[str]:
    mask = mods.mask.graph if mods and mods.mask and mods.mask.graph else constant(True, BOOL)
    bounds, (lines, (visible,)) = bound_mask(mask), emit_cuda([mask])
    ends = [
        f"const double {input_name(side, number, end)} = {side}_terms[{number}].{end};"
        for side, terms in bounds.terms.items()
        for number in range(len(terms))
        for end in ("low", "high")
    ]
    verdicts = {"is_full": bounds.is_full, "is_hidden": bounds.is_hidden}
    q_terms, kv_terms = ({f"terms[{n}]": term for n, term in enumerate(bounds.terms[side])} for side in ("q", "kv"))
    return [
        "struct MaskMod {",
        f"static constexpr int Q_TERMS = {len(q_terms)}, KV_TERMS = {len(kv_terms)};",
        *(
            "static DEVICE bool is_visible(const Params& p, const Pair& pair) {",
            _PAIR,
            *lines,
            f"return {visible};",
            "}",
        ),
        *_function("q_terms", "double* terms", q_terms),
        *_function("kv_terms", "double* terms", kv_terms),
        *_function(
            "classify",
            "const Interval* q_terms, const Interval* kv_terms, bool& is_full, bool& is_hidden",
            verdicts,
            ends,
        ),
        "};",
    ]


def _function(name: str, parameters: str, results: dict[str, Node], preamble: Sequence[str] = ()) -> list[str]:
    lines, names = emit_cuda(list(results.values()))
    stores = [f"{target} = {value};" for target, value in zip(results, names, strict=True)]
    head = f"static DEVICE void {name}(const Params& p, const Pair& pair, {parameters}) {{"
    return [head, _PAIR, *preamble, *lines, *stores, "}"]
