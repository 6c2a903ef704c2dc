import pytest

from tests.support.checkpoints import write_tiny
from tests.support.front_end import small_tokenizer


@pytest.fixture(scope="session")
def talking(tmp_path_factory):
    """A tiny random Llama with a SentencePiece tokenizer that covers its vocabulary."""
    folder, tokenizer = tmp_path_factory.mktemp("talking"), small_tokenizer("sentencepiece")
    tokenizer.save_pretrained(folder)
    return write_tiny(folder, "llama", vocab_size=len(tokenizer), max_position_embeddings=2048)
