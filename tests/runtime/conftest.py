import pytest

from tests.support.reference import decide, write_config


@pytest.fixture
def make_setup(tmp_path):
    return lambda **options: decide(write_config(tmp_path), load_format="dummy", **options).setup
