"""The exceptions that are particular to unattn."""


class UnsupportedError(ValueError):
    """A valid call that none of the backends tried can run. The message gives each one's reasons."""
