"""Makes ranks that disagree about a call raise, where they would hang or compute nonsense."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from unattn import env
from unattn.device import is_capturing
from unattn.distributed.link import Link

_Read = TypeVar("_Read")
FIRST_CALLS = 8


class Agreement:
    """Which calls are compared follows from their count alone. A rank cannot tell that another's call is new."""

    def __init__(self, calls: int = FIRST_CALLS) -> None:
        self._calls_left = calls

    def reach(self, link: Link, tensor: Any, read: Callable[[], _Read], describe: Callable[[_Read], str]) -> _Read:
        """What `read` returns. It checks this rank's arguments, of which `tensor` should be one, and sends nothing."""
        if self._calls_left:
            self._calls_left -= 1
        elif not env.checks_everything():
            return read()
        device = link.served(tensor.device if isinstance(tensor, Tensor) else None)
        if is_capturing(device):
            return read()
        try:
            result = read()
        except (TypeError, ValueError) as error:
            link.gather_texts(f"the error {error!r}", device)
            raise
        texts = link.gather_texts(describe(result), device)
        for rank, text in enumerate(texts):
            if text != texts[0]:
                raise ValueError(
                    f"every rank must make the same call, but rank 0 has {texts[0]} and rank {rank} has {text}"
                )
        return result
