"""Writes the support table of docs/backends.md from the backends' declared limits."""

import pathlib
import re

from unattn.backends import BUILT_IN
from unattn.dispatch.rewrites import REWRITES
from unattn.problem import FEATURES

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "backends.md"


def updated_page():
    # Classes, since an instance may narrow its limits for the process that it is in.
    kinds = [type(backend) for backend in BUILT_IN]
    rows = [
        ["", *(f"`{kind.name}` {kind.kernel}".strip() for kind in kinds)],
        ["---"] * (len(kinds) + 1),
        ["dtypes", *(", ".join(map(_short_name, kind.dtypes)) for kind in kinds)],
        *([words, *(_support(kind, feature) for kind in kinds)] for feature, words in FEATURES.items()),
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"(?s)(?<=<!-- support table -->\n).*(?=<!-- end of support table -->)", table, PAGE.read_text())


def _short_name(dtype):
    return str(dtype).removeprefix("torch.").replace("bfloat", "bf").replace("float", "fp")


def _support(kind, feature):
    if feature in kind.features:
        return "forward" if feature in kind.forward_only_features and feature not in ("paged", "fp8") else "yes"
    is_rewritten = any(rewrite.feature == feature for rewrite in REWRITES)
    # Gathered pages are a padded cache.
    return "rewrite" if is_rewritten and (feature != "paged" or "padded" in kind.features) else ""


if __name__ == "__main__":
    PAGE.write_text(updated_page())
