import pytest

from tests.support.checkpoints import write_tiny
from tests.support.front_end import small_tokenizer


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("batch-model"), small_tokenizer("byte-level")
    tokenizer.save_pretrained(folder)
    return write_tiny(folder, "llama", vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=64)
