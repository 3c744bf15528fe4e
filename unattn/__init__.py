"""One attention call for PyTorch. The names in `__all__` are the public interface; all else is private."""

from unattn import compat, integrations
from unattn.arguments.scalars import CausalType
from unattn.backends import Backend
from unattn.compat.flex import flex_attention
from unattn.compat.patching.patch import patch
from unattn.device import is_blackwell_dc, is_hopper, is_mi355x
from unattn.dispatch.autotune.tuning import tune
from unattn.dispatch.registry import register_backend, supported_backends, use_backend
from unattn.distributed.context import ContextParallel
from unattn.errors import UnsupportedError
from unattn.frontend.append import append_kv
from unattn.frontend.attention import attention
from unattn.frontend.explain import explain
from unattn.frontend.fp8 import Fp8
from unattn.frontend.merge import merge_attentions
from unattn.frontend.neighborhood import neighborhood_attention
from unattn.integrations.sdpa import scaled_dot_product_attention
from unattn.version import __version__ as __version__

__all__ = [
    "Backend",
    "CausalType",
    "ContextParallel",
    "Fp8",
    "UnsupportedError",
    "append_kv",
    "attention",
    "compat",
    "explain",
    "flex_attention",
    "integrations",
    "is_blackwell_dc",
    "is_hopper",
    "is_mi355x",
    "merge_attentions",
    "neighborhood_attention",
    "patch",
    "register_backend",
    "scaled_dot_product_attention",
    "supported_backends",
    "tune",
    "use_backend",
]
