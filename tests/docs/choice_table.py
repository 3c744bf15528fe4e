"""Writes the tables of docs/backends.md that say what unattn knows of each GPU, and what `auto` chooses there."""

import contextlib
import re

import pytest
import torch
from packaging.version import Version

from tests.docs.support_table import PAGE
from tests.harness.targets import built_in, problem_of
from unattn import architectures
from unattn.backends import BUILT_IN
from unattn.backends.triton import Triton
from unattn.backends.vendors.base import Vendor
from unattn.device import Device
from unattn.dispatch import failures, registry
from unattn.dispatch.checks.first_use import FirstUse
from unattn.dispatch.selection import Request, select

GPUS = {
    "T4": "sm75", "A100": "sm80", "RTX 4090": "sm89", "RTX 5090": "sm120", "B200": "sm100", "MI300X": "gfx942",
    "MI355X": "gfx950", "RX 7900": "gfx1100",
}  # fmt: skip


def gpu(arch):
    return Device("cuda", "amd" if arch.startswith("gfx") else "nvidia", arch, arch, 100)


def call(queries=2048, keys=2048, heads_kv=16, dim=128, dtype=torch.float16, train=True, batch=1, **options):
    query = torch.empty(1, 1, 1, dim, dtype=dtype, requires_grad=train).expand(batch, queries, 16, -1)
    key = torch.empty(1, 1, 1, dim, dtype=dtype).expand(batch, keys, heads_kv, -1)
    return problem_of(query, key, key, **options)._replace(device=torch.device("cuda", 0))


def typical_calls():
    decoding = dict(queries=1, heads_kv=4, train=False, batch=8, seqlens_KV=[100] * 8)
    return {
        "plain": call(),
        "causal GQA": call(heads_kv=4, is_causal=True),
        "packed, causal": call(is_causal=True, seqlens_Q=[2000, 48]),
        "window": call(window_size=(512, 0)),
        "dropout": call(dropout_p=0.1),
        "head dim 256": call(dim=256, is_causal=True),
        "softcap": call(softcap=30.0, is_causal=True),
        "bool `attn_mask`": call(attn_mask=torch.ones(2048, dtype=torch.bool)),
        "float32": call(dtype=torch.float32),
        "`score_mod`": call(score_mod=lambda score, b, h, q, kv: score.tanh()),
        "`mask_mod`": call(mask_mod=lambda b, h, q, kv: (kv <= q) | (kv < 100)),
        "`block_mask`": call(block_mask=torch.ones(16, 16, dtype=torch.bool), block_size=128),
        "decoding, padded cache": call(**decoding),
        "decoding, pages of 16": call(keys=16, page_table=torch.zeros(8, 8, dtype=torch.int32), **decoding),
    }


@contextlib.contextmanager
def installed(vendors, triton="3.7.1"):
    """Takes every build for complete and right, so that only the declared limits and the order decide."""
    with pytest.MonkeyPatch.context() as patch, built_in([type(backend)() for backend in BUILT_IN]):
        patch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
        patch.setattr(torch.backends.cudnn, "version", lambda: 91900)
        patch.setattr(torch.version, "hip", None)
        patch.setattr(failures, "prepare_route", lambda *_: None)
        patch.setattr(FirstUse, "objection", lambda *_: None)
        patch.setattr(Triton, "version", lambda _: triton)
        for backend in BUILT_IN:
            if isinstance(backend, Vendor):
                backend.probe = lambda _: None if vendors else "is not installed"
                backend.version = lambda: "99"
        yield
        registry.why_unusable.cache_clear()


def choice(problem, arch):
    chosen = select(problem, gpu(arch), Request())
    return " / ".join(dict.fromkeys(route.backend.name for route in (chosen.forward, chosen.backward) if route))


def choices(vendors):
    with installed(vendors):
        rows = [[name, *(choice(x, arch) for arch in GPUS.values())] for name, x in typical_calls().items()]
    return _table(["with every vendor" if vendors else "with torch alone", *GPUS], rows)


def known_architectures():
    rows = [
        [
            " to ".join(dict.fromkeys((each.first, each.last))),
            each.examples,
            _triton_versions(each) if each.tiles else "",
            ", ".join(f"`{name}`" for name in each.order),
        ]
        for each in (*architectures.TABLE, architectures.UNKNOWN)
    ]
    return _table(["architecture", "such as", "`triton` needs", "order"], rows)


def _triton_versions(architecture):
    oldest = max(architecture.oldest_triton, "3.6", key=Version)
    return f"{oldest}, and before {architecture.dropped_in_triton}" if architecture.dropped_in_triton else oldest


def updated_page():
    page = PAGE.read_text()
    for name, text in (("architectures", known_architectures()), ("choices", f"{choices(False)}\n{choices(True)}")):
        page = re.sub(rf"(?s)(?<=<!-- {name} -->\n).*(?=<!-- end of {name} -->)", text, page)
    return page


def _table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


if __name__ == "__main__":
    PAGE.write_text(updated_page())
