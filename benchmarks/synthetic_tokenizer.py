"""A tokenizer for a model with random weights, which may produce any token: it has text for every one."""

import itertools
import json
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def write_tokenizer(folder: Path, size: int) -> None:
    """Byte-level BPE: the 256 bytes, and then ever longer words, with and without a space before them."""
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges, stems = [], ["Ġ", *string.ascii_lowercase]
    growth = ((stem, letter) for stem in stems for letter in string.ascii_lowercase)
    for stem, letter in itertools.islice(growth, size - len(vocabulary) - 1):
        vocabulary[stem + letter] = len(vocabulary)
        merges.append((stem, letter))
        stems.append(stem + letter)
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    assert tokenizer.get_vocab_size() == size
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
