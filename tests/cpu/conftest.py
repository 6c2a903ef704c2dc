import pytest

from crosswind_cpu.thread_pool import ThreadPool


@pytest.fixture
def pool():
    pool = ThreadPool(2)
    yield pool
    pool.close()
