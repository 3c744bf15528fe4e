"""For the tests that download a model."""

import os

import pytest


def skip_if_offline(name):
    """Only on request, so that a download that breaks is still a failure."""
    hub = pytest.importorskip("huggingface_hub")
    if hub.constants.HF_HUB_OFFLINE and not (os.path.isdir(name) or hub.try_to_load_from_cache(name, "config.json")):
        pytest.skip(f"HF_HUB_OFFLINE is set, and {name} is not in the cache")
