import pytest

from tests.support.ranks import descendants, short_folder


@pytest.fixture(scope="module", autouse=True)
def no_process_is_left():
    before = descendants()
    yield
    assert set(descendants()) <= set(before)


@pytest.fixture
def ray_folder():
    with short_folder() as folder:
        yield folder
