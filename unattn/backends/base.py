"""What a backend is: limits as data, a forward and a backward."""

import abc
from collections.abc import Collection, Container, Sequence
from typing import Any

import torch
from torch import Tensor

from unattn.arguments.table import ALL_FEATURES
from unattn.device import Device
from unattn.kernels.launch import BackwardLaunch, Launch
from unattn.problem import Gradients, Inputs, Outputs, Problem, Tangents


class Backend(abc.ABC):
    """An attention kernel. Subclass it, declare its limits, and pass an instance to `register_backend`.

    A backend has no autograd, and never sees a call with no queries or no keys at all.
    """

    name: str
    kernel: str = ""  # tells apart the built-in backends that share a name
    install: str = ""  # the command that makes it usable
    approximate: bool = False  # if so, it runs only when named
    fp8_products: bool = False  # it multiplies float8 inputs as they are, rounding the probabilities to 8 bits too

    device_types: Collection[str] | None = None  # None is any
    architectures: Container[str] | None = None  # such as "sm90" and "gfx942"; None is any
    dtypes: Collection[torch.dtype] = (torch.float16, torch.bfloat16)  # of the output
    features: Collection[str] = ()  # keys of FEATURES, or the names of later features
    forward_only_features: Collection[str] = ()  # those of `features` that its backward lacks
    has_backward: bool = True
    head_dim_multiple: int = 1
    max_head_dim: int | None = None
    head_dim_sizes: Sequence[int] = ()  # if given, the only ones that it takes for D = Dv, smallest first
    unequal_head_dims: Collection[tuple[int, int]] | None = None  # if given, the only (D, Dv) that "dim_v" covers
    max_batch_and_heads: int | None = None
    reads_padding: bool = False  # NaN in padding or unused pages may reach its results, so `auto` gives it neither
    keywords: Collection[str] = ()  # what `backend_kwargs` may hold
    torch_switch: str = ""  # "flash", "mem_efficient" or "cudnn": it obeys torch's enable_<that>_sdp

    # Its refusals and drawbacks see no more of the lengths than dispatch.selection.kind_of keeps, and what `prepare`
    # loads serves them all. So a new length needs no new choice.
    _judges_by_kind: bool = False
    # A page that lies outside every query's window has no effect on it, whatever the page and its entry hold.
    _skips_unseen_pages: bool = False
    # It has `_tangent` and `_second_order`, which see no rewrite but the padding of head dims.
    _has_higher_passes: bool = False
    # The name of the backend whose higher passes repeat its dropout draw from `Inputs.seed`, if that is another.
    _draws_like: str = ""

    def probe(self, device: Device) -> str | None:
        """Why it cannot run on `device` at all, or None. An exception counts as a reason."""
        return None

    def version(self) -> str:
        return ""

    def refusals(self, problem: Problem, device: Device, backward: bool) -> list[str]:
        """Every reason why it cannot run that pass of `problem`. Extend it with limits that are not plain data."""
        reasons = []
        if backward and not self.has_backward:
            reasons.append("has no backward pass")
        if problem.out_dtype not in self.dtypes:
            reasons.append(f"takes {', '.join(map(str, self.dtypes))}, not {problem.out_dtype}")
        for feature in sorted(problem.features):
            if ALL_FEATURES[feature].is_for_forward if backward else ALL_FEATURES[feature].is_for_backward:
                continue
            if feature not in self.features:
                reasons.append(f"does not support {ALL_FEATURES[feature].words}")
            elif backward and feature in self.forward_only_features:
                reasons.append(f"has no backward pass for {ALL_FEATURES[feature].words}")
        for dim in sorted({problem.dim, problem.dim_v}):
            if dim % self.head_dim_multiple:
                reasons.append(f"takes head dims that are multiples of {self.head_dim_multiple}, not {dim}")
            if self.max_head_dim is not None and dim > self.max_head_dim:
                reasons.append(f"takes head dims up to {self.max_head_dim}, not {dim}")
        largest = max(problem.sequences, problem.heads)
        if self.max_batch_and_heads is not None and largest > self.max_batch_and_heads:
            reasons.append(f"takes up to {self.max_batch_and_heads} sequences or heads, not {largest}")
        reasons += [
            f"takes the backend_kwargs {sorted(self.keywords)}, not {keyword!r}"
            for keyword, _ in problem.kwargs
            if keyword not in self.keywords
        ]
        return reasons

    def drawback(self, problem: Problem, device: Device, backward: bool) -> str | None:
        """Why `auto` should try the other fused kernels first, although this one is right; or None."""
        return None

    def prepare(self, problem: Problem, backward: bool) -> None:  # noqa: B027 (optional)
        """Compile or load what that pass needs, once it is chosen. An exception counts as a refusal."""

    @abc.abstractmethod
    def forward(self, problem: Problem, inputs: Inputs) -> Sequence[Any]:
        """Return the leading fields of `Outputs`, at least `(out, lse)`, in memory of their own."""

    def backward(
        self, problem: Problem, inputs: Inputs, outputs: Outputs, grad_out: Tensor, grad_lse: Tensor | None
    ) -> Sequence[Any]:
        """Return the leading fields of `Gradients`, at least `(dq, dk, dv)`.

        `outputs` are contiguous. They may come from another backend, and cover more keys than `inputs` holds.
        `grad_out` and `grad_lse` have their shapes, with any strides.
        """
        raise NotImplementedError(f"{self.name} must define backward or set has_backward = False")

    def _higher_refusals(self, problem: Problem, device: Device) -> list[str]:
        return self.refusals(problem, device, backward=True)

    def _prepare_higher(self, problem: Problem, second_order: bool) -> None:  # noqa: B027 (optional)
        """As `prepare`, for one of the next two."""

    def _tangent(self, problem: Problem, inputs: Inputs, tangents: Tangents) -> tuple[Tensor, Tensor]:
        """The tangents of `out` and `lse`."""
        raise NotImplementedError(f"{self.name} has no tangent pass")

    def _second_order(
        self, problem: Problem, inputs: Inputs, tangents: Tangents, grad_out: Tensor, grad_lse: Tensor | None
    ) -> tuple[Tensor, Tensor, Gradients]:
        """The results of `_tangent`, then the tangents of `backward`'s with `grad_out` and `grad_lse` held fixed."""
        raise NotImplementedError(f"{self.name} has no second-order pass")

    def _bind(self, problem: Problem, inputs: Inputs) -> Launch | None:
        """The forward pass for tensors that lie in memory as these do, if it needs no copy of them."""
        return None

    def _bind_backward(self, problem: Problem, inputs: Inputs, grad_out: Tensor) -> BackwardLaunch | None:
        """Likewise."""
        return None

    def _replanning(self, problem: Problem, gains_little: bool) -> str | None:
        """Why `auto` must keep a new size from a library that plans for each one, if it must."""
        return None

    def _why_only_when_named(self) -> str | None:
        """Why `auto` must do without the installed version, if it must."""
        return None

    def _is_ours_for(self, device: Device) -> bool:
        """Whether unattn promises this kernel on `device`, so that doing without it deserves a warning."""
        return False
