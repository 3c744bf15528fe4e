"""One file for each backend. To add one, write its file and put it in BUILT_IN."""

from unattn.backends.base import Backend
from unattn.backends.math import Math

# In order of preference.
BUILT_IN: list[Backend] = [
    Math(),
]
