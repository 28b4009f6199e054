import pytest
from served import start_client


@pytest.fixture
def client(tmp_path):
    with start_client(tmp_path) as client:
        yield client
