"""Writes the support table of docs/backends.md from the backends' declared limits."""

import pathlib
import re

import torch

from unattn.arguments.table import ALL_FEATURES
from unattn.backends import BUILT_IN
from unattn.dispatch.rewrites import REWRITES
from unattn.problem import FEATURES

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "backends.md"
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LEVELS = ("yes", "forward", "rewrite", "")


def updated_page():
    # Classes, since an instance may narrow its limits for the process that it is in.
    names = dict.fromkeys(backend.name for backend in BUILT_IN)
    kinds = [[type(backend) for backend in BUILT_IN if backend.name == name] for name in names]
    rows = [
        ["", *(f"`{name}`" for name in names)],
        ["---"] * (len(names) + 1),
        *([_short_name(x), *("yes" * any(x in kind.dtypes for kind in each) for each in kinds)] for x in _DTYPES),
        ["largest head dim", *(str(_largest_head_dim(each)) for each in kinds)],
        *(
            [words, *(min((_support(kind, name) for kind in each), key=_LEVELS.index) for each in kinds)]
            for name, words in (FEATURES | {name: feature.words for name, feature in ALL_FEATURES.items()}).items()
        ),
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"(?s)(?<=<!-- support table -->\n).*(?=<!-- end of support table -->)", table, PAGE.read_text())


def _short_name(dtype):
    return str(dtype).removeprefix("torch.")


def _largest_head_dim(kinds):
    limits = [kind.max_head_dim for kind in kinds]
    return "any" if None in limits else max(limits)


def _support(kind, feature):
    if feature in kind.features:
        lacks_backward = feature in kind.forward_only_features or not kind.has_backward
        return "forward" if lacks_backward and feature not in ("paged", "fp8") else "yes"
    is_rewritten = any(rewrite.feature == feature for rewrite in REWRITES)
    # Gathered pages are a padded cache.
    return "rewrite" if is_rewritten and (feature != "paged" or "padded" in kind.features) else ""


if __name__ == "__main__":
    PAGE.write_text(updated_page())
