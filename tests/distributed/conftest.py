"""The workers that all these tests share."""

import pytest

from tests.distributed.pool import Pool


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    workers = Pool(tmp_path_factory.mktemp("pool"), 4)
    yield workers
    workers.close()
