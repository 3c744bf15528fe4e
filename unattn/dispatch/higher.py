"""Chooses the backend of the tangent and second-order passes."""

from unattn.backends import BUILT_IN, Backend
from unattn.backends.math import Math
from unattn.device import describe_device
from unattn.dispatch.plan import Plan
from unattn.dispatch.registry import why_unusable
from unattn.errors import UnsupportedError
from unattn.problem import Problem


def higher_backend(problem: Problem, drew_dropout: Plan | None) -> Backend:
    """One of ours, whichever is named. With dropout it can only be the one that ran the forward pass."""
    if problem.is_empty:
        return Math()
    if drew_dropout is not None:
        backend = drew_dropout.forward_backend
        if backend is None or not backend._has_higher_passes:
            raise UnsupportedError(
                f"with dropout_p, forward-mode and second derivatives need backend='math': no other pass can repeat "
                f"the draw of {backend.name if backend else 'a kernel that is yet to be chosen'}"
            )
        return backend
    device = describe_device(problem.device)
    able = (x for x in BUILT_IN if x._has_higher_passes and not why_unusable(x, device))
    return next((x for x in able if not x.refusals(problem, device, True)), Math())
