import functools

import pytest

from tests.support.checkpoints import SMOLLM2, write_tiny
from tests.support.oracle import Oracle


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("qwen3")` is the folder of a small random checkpoint of that family, with no tokenizer."""
    return functools.cache(lambda family="llama": write_tiny(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def smollm2_oracle():
    return Oracle(SMOLLM2)
