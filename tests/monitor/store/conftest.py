from contextlib import closing

import pytest
from stores import StoreBuilder


@pytest.fixture
def builder(tmp_path):
    with closing(StoreBuilder(tmp_path / "store", origin=100.0)) as builder:
        yield builder
