"""Prints a call's score and mask functions as the header that csrc/ includes."""

import functools
from collections.abc import Sequence

from unattn.mods.bands import all_of, conjuncts
from unattn.mods.distances import depends_only_on_distance, distance_terms
from unattn.mods.emit import emit_cuda
from unattn.mods.graph import BOOL, FLOAT32, Node, constant, node
from unattn.mods.intervals import bound_mask, input_name
from unattn.mods.mods import Mods

_PAIR = "const auto [b, h, q, kv] = pair;"


@functools.lru_cache(maxsize=256)
def header_for(mods: Mods | None, backward: bool) -> str:
    """A function that is not there does nothing. The gradient of a capture follows all captures in Params."""
    lines = ["#pragma once", '#include "common/mod_operations.cuh"', "#pragma nv_diag_suppress 177, 550  // unused"]
    lines += [*_score_mod(mods, backward), *_mask_mod(mods, backward)]
    return "\n".join([*lines, "#pragma nv_diag_default 177, 550", ""])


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
    is_by_distance = ["q" in load.inputs and depends_only_on_distance(load) for load, _ in by_load]
    by_distance = sum(bit << number for number, bit in enumerate(is_by_distance))
    terms = {term: f"terms[{n}]" for n, term in enumerate(distance_terms(list(results.values())))}
    parameters = "const float* terms, float score, float& result, float& slope, float* partials"
    return [
        "struct ScoreMod {",
        f"static constexpr int LOADS = {len(by_load)}, DISTANCE_TERMS = {len(terms)};",
        f"static constexpr bool HAS_SLOPE = {int(not slope.is_constant(1))};",
        f"static DEVICE constexpr bool is_by_distance(int load) {{ return {by_distance}ull >> load & 1; }}",
        *_function("distance_terms", "float* terms", {name: term for term, name in terms.items()}),
        *_function("apply", parameters, results, known=terms),
        "static DEVICE float* gradient_of(const Params& p, int load, const Pair& pair) {",
        *(_PAIR, *gradients, "return nullptr;", "}"),
        "};",
    ]


def _mask_mod(mods: Mods | None, backward: bool) -> list[str]:
    mask = mods.mask.graph if mods and mods.mask and mods.mask.graph else constant(True, BOOL)
    bounds, conditions = bound_mask(mask), conjuncts(mask)
    by_column = [each for each in conditions if each.inputs & {"q", "kv"} == {"q" if backward else "kv"}]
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
        f"static constexpr bool HIDES_COLUMNS = {int(bool(by_column))};",
        *_condition("is_visible", mask),
        *_condition("is_column_visible", all_of(by_column)),
        *_condition("is_pair_visible", all_of(each for each in conditions if each not in by_column)),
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


def _condition(name: str, condition: Node) -> list[str]:
    lines, (holds,) = emit_cuda([condition])
    return [f"static DEVICE bool {name}(const Params& p, const Pair& pair) {{", _PAIR, *lines, f"return {holds};", "}"]


def _function(
    name: str,
    parameters: str,
    results: dict[str, Node],
    preamble: Sequence[str] = (),
    known: dict[Node, str] | None = None,
) -> list[str]:
    lines, names = emit_cuda(list(results.values()), known)
    stores = [f"{target} = {value};" for target, value in zip(results, names, strict=True)]
    head = f"static DEVICE void {name}(const Params& p, const Pair& pair, {parameters}) {{"
    return [head, _PAIR, *preamble, *lines, *stores, "}"]
