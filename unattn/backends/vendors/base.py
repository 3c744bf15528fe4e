"""What the adapters share: checks of the installed package, and of the keywords meant for it."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from unattn.backends.base import Backend
from unattn.device import Device, is_capturing
from unattn.problem import UNBOUNDED, Inputs, Outputs, Problem, Side

_TRIAL_TOKENS = 256  # also a page size that every vendor takes


class Vendor(Backend):
    """A kernel from a package that the user installs. Its build may be anything, so `auto` checks it on first use."""

    device_types = ("cuda",)
    keywords: Mapping[str, type] = {}

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        return super().refusals(problem, device, backward) + [
            f"takes backend_kwargs[{keyword!r}] of type {self.keywords[keyword].__name__}, not {value!r}"
            for keyword, value in problem.kwargs
            if keyword in self.keywords and type(value) is not self.keywords[keyword]
        ]

    def prepare(self, problem: Problem, backward: bool) -> None:
        """Features can be compiled out of a build with no record of it, but asking for one raises."""
        if not is_capturing(problem.device):
            _try_once(self, _miniature(problem), backward)


def version_fault(package: str, version: str, allowed: str) -> str | None:
    is_allowed = SpecifierSet(allowed).contains(Version(version).public, prereleases=True)
    return None if is_allowed else f"needs {package}{allowed}, not {version}"


def parameters_fault(function: Callable[..., Any], names: Iterable[str]) -> str | None:
    missing = sorted(set(names) - set(inspect.signature(function).parameters))
    return f"found a build whose {function.__name__} lacks {', '.join(missing)}" if missing else None


def float8_faults(problem: Problem, dtypes: tuple[torch.dtype, ...]) -> list[str]:
    """For a kernel that multiplies in float8, and takes nothing else."""
    if problem.dtype == problem.key_dtype == problem.value_dtype and problem.dtype in dtypes:
        return []
    return [f"needs query, key and value all in {' or all in '.join(map(str, dtypes))}"]


def wants_determinism(problem: Problem) -> bool:
    return problem.deterministic or dict(problem.kwargs).get("deterministic", False)


def keywords_among(problem: Problem, *names: str) -> dict[str, Any]:
    return {name: value for name, value in problem.kwargs if name in names}


def _miniature(problem: Problem) -> Problem:
    """One short sequence that asks for the same features."""
    grid = tuple(axis._replace(length=16, window=4, stride=1, dilation=1) for axis in problem.neighborhood)
    tokens = 16 ** len(grid) if grid else _TRIAL_TOKENS
    return problem._replace(
        sequences=1,
        q=Side(problem.q.form, 1, tokens, tokens),
        kv=Side(problem.kv.form, 1, tokens, tokens),
        heads=1 if problem.heads == problem.heads_kv else 2,
        heads_kv=1,
        scale=1.0,
        left=problem.left if problem.left == UNBOUNDED else 2,
        right=min(problem.right, 2),
        softcap=float(problem.softcap > 0),
        dropout_p=0.5 * (problem.dropout_p > 0),
        neighborhood=grid,
        needs_lse=True,
        may_sync=False,
    )


@functools.lru_cache(maxsize=1024)
def _try_once(backend: Vendor, problem: Problem, backward: bool) -> None:
    device, tokens = problem.device, problem.q.tokens

    def zeros(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    def lengths(side: Side) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        offsets = torch.arange(0, 2 * tokens, tokens, dtype=torch.int32, device=device)
        return offsets if side.is_packed else None, None if side.form in ("dense", "packed") else offsets.diff()

    inputs = Inputs(
        zeros(problem.dtype, 1, tokens, problem.heads, problem.dim),
        zeros(problem.key_dtype, 1, tokens, 1, problem.dim),
        zeros(problem.value_dtype, 1, tokens, 1, problem.dim_v),
        None,
        zeros(torch.float32, problem.heads) if problem.sinks else None,
        zeros(torch.float32, 1, problem.heads) if problem.alibi else None,
        *lengths(problem.q),
        *lengths(problem.kv),
        zeros(torch.int32, 1, 1) if problem.kv.form == "paged" else None,
    )
    draws = [device] if problem.dropout_p and device.type == "cuda" else []
    with torch.no_grad(), torch.random.fork_rng(draws, enabled=problem.dropout_p > 0):
        out, lse, *rest = backend.forward(problem, inputs)
        if backward:
            backend.backward(problem, inputs, Outputs(out.contiguous(), lse.contiguous(), *rest), out, None)
