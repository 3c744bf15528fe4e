"""Reads the scalar arguments, and the process-wide settings that stand in for those left out."""

from collections.abc import Sequence
from typing import Any

import torch

from unattn import _torch, env
from unattn.arguments.table import SCALARS, Options
from unattn.dispatch import registry

Settings = tuple[str, bool, str, bool]
_READERS = tuple((argument.option or argument.name, argument.read, argument.name) for argument in SCALARS)


def read_settings() -> Settings:
    """What "auto" means, torch's deterministic flag and SDPA switches, and the default of `batch_invariant`."""
    return registry.default_backend(), torch.are_deterministic_algorithms_enabled(), _switched_off(), _is_invariant()


def read_options(scalars: Sequence[Any], settings: Settings) -> tuple[Options, str]:
    """`scalars` are in the order of SCALARS. Also returns the layout. The options ask for no gradient yet."""
    values = {option: read(name, given) for (option, read, name), given in zip(_READERS, scalars, strict=True)}  # type: ignore[misc]
    default_backend, is_deterministic, switched_off, is_invariant = settings
    (left, right), is_causal, layout = values.pop("window_size"), values.pop("is_causal"), values.pop("layout")
    if values["backend"] == "auto":
        values["backend"] = default_backend
    if values["backend_kwargs"] and values["backend"] == "auto":
        raise ValueError(
            f"backend_kwargs belong to one backend, so name it; got {values['backend_kwargs']} with backend='auto'"
        )
    if values["deterministic"] is None:
        values["deterministic"] = is_deterministic
    if values["batch_invariant"] is None:
        values["batch_invariant"] = is_invariant
    if values["dropout_p"]:
        refuse_invariance(values["batch_invariant"], "dropout, whose draw follows a query's place in the batch")
    options = Options(
        left=left,
        right=0 if is_causal else right,
        backward=False,
        mask_grad=False,
        compiled=torch.compiler.is_compiling(),
        switched_off=switched_off,
        **values,
    )
    return options, layout


def refuse_invariance(is_invariant: bool, obstacle: str) -> None:
    if is_invariant:
        raise ValueError(
            f"batch_invariant=True (the default under UNATTN_BATCH_INVARIANT=1) cannot hold with {obstacle}; "
            "pass batch_invariant=False"
        )


_is_invariant = _torch.constant_when_compiled(env.is_batch_invariant)


@_torch.constant_when_compiled  # as SDPA reads them
def _switched_off() -> str:
    return (
        ("" if _torch.is_flash_enabled() else "flash ")
        + ("" if _torch.is_mem_efficient_enabled() else "mem_efficient ")
        + ("" if _torch.is_cudnn_enabled() else "cudnn ")
    )
