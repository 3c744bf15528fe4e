"""Where pickles look for `Fp8`."""

from unattn.fp8.module import Fp8

Fp8.__module__ = __name__  # torch.load's allowlist matches a class by this name

__all__ = ["Fp8"]
