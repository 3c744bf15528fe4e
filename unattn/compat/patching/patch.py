"""`patch`."""

import collections
import threading

from unattn.arguments.scalars import read_flag
from unattn.dispatch import registry

_lock = threading.Lock()


class Patch:
    """What `patch` returns. `calls` counts the calls by backend name, or as "original"."""

    def __init__(self, targets: list[str]) -> None:
        from unattn.compat.patching import counting, switches  # which `import unattn` should not wait for

        self._tally = counting.Tally(targets)
        self.calls: collections.Counter[str] = self._tally.by_backend
        with _lock:
            for target in targets:
                if target not in counting.patched:
                    switches.switch_on(target)
            counting.start(self._tally)

    def undo(self) -> None:
        """Put back the originals that no other patch covers. A second call does nothing."""
        from unattn.compat.patching import counting, switches

        with _lock:
            for target in counting.stop(self._tally):
                switches.switch_off(target)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch(sdpa: bool = True, flex: bool = True, flash_attn: bool = True) -> Patch:
    """Run other code's attention calls on unattn, in every thread, until `.undo()` or the end of a `with` block.

    A call that `auto` cannot take goes to torch's own function. The result's `.calls` is a `Counter` by backend name.

    Args:
        sdpa: replace `torch.nn.functional.scaled_dot_product_attention`.
        flex: replace `torch.nn.attention.flex_attention.flex_attention`.
        flash_attn: make `import flash_attn` and `import flash_attn_interface` give the stand-ins.
    """
    flags = {"sdpa": sdpa, "flex": flex, "flash_attn": flash_attn}
    if registry.default_backend() != "auto":  # or a misspelt name would send every call to the original
        registry.backends_named(registry.default_backend())
    return Patch([name for name, flag in flags.items() if read_flag(name, flag)])
