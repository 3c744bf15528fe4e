"""The exception that is particular to unattn, and the one that must never count against a kernel."""


class UnsupportedError(ValueError):
    """A valid call that none of the backends tried can run. The message gives each one's reasons."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocators, the CUDA driver, Triton and cuDNN each have a type of their own for it."""
    text = str(error).lower().replace("_", " ")
    return "OutOfMemory" in type(error).__name__ or "out of memory" in text or "can't allocate memory" in text
