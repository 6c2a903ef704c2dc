"""Wraps a transformers tokenizer: it encodes text, and gives each token's bytes for detokenizing."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from crosswind.config import EngineConfig
from crosswind.errors import UPGRADE_TRANSFORMERS, one_line
from crosswind.text.cancellation import raise_if_cancelled
from crosswind.text.long_text import LONG_TEXT_LENGTH, encode_in_pieces
from crosswind.weights.finding import Unreachable, check_tokenizer_files, read_json, source_of
from crosswind.weights.finding.source import ModelSource

DECODE_PIECE_TOKENS = 8192  # the Rust tokenizer holds the GIL while it decodes
TEKKEN_SETTINGS = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
REPLACEMENT = "\ufffd"
BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(_UNPRINTABLE)
}


class ByteTable(dict[int, bytes]):
    """Filled on demand, since reading a whole vocabulary would add seconds to the start."""

    def __init__(self, find: Callable[[int], bytes]) -> None:
        self._find = find

    def __missing__(self, token_id: int) -> bytes:
        found = self[token_id] = self._find(token_id)
        return found


class Tokenizer:
    def __init__(self, hf: Any) -> None:
        self.hf = hf
        self.eos_token_ids: list[int] = [] if hf.eos_token_id is None else [hf.eos_token_id]
        self.eos_token_ids += map(hf.convert_tokens_to_ids, getattr(hf, "ends_of_turn", ()))
        added = hf.added_tokens_decoder
        self.added_tokens: dict[int, bytes] = {token_id: token.content.encode() for token_id, token in added.items()}
        self.special_ids = frozenset(hf.all_special_ids) | {i for i, token in added.items() if token.special}

        plain, with_special = (hf.encode("a a", add_special_tokens=special) for special in (False, True))
        if not plain or self.special_ids.issuperset(plain):
            raise ValueError("it has no vocabulary")
        self.prefix_ids: list[int] = with_special[: with_special.index(plain[0])]
        """What it adds before a text, such as BOS."""
        self.suffix_ids: list[int] = with_special[len(with_special) - with_special[::-1].index(plain[-1]) :]
        """What it adds after a text, such as BERT's [SEP]."""
        self._anchor = plain[0]
        self._rust = _rust_tokenizer(hf)
        self.decode = _decoder(hf)
        """Decodes a whole text, and keeps its special tokens."""
        self.token_bytes = ByteTable(partial(_token_bytes, hf, self.decode, plain[0], self.decode(plain[:1])))
        """The bytes that a token adds in the middle of a text. Empty for an id that the tokenizer does not have."""
        self.visible_bytes = ByteTable(self.token_bytes.__getitem__)
        """The same, but empty for a special token."""
        self.visible_bytes.update(dict.fromkeys(self.special_ids, b""))
        self.drops_first_space = self.token_bytes[plain[-1]].startswith(b" ") and hf.decode(plain[-1:]) == "a"
        """SentencePiece puts a space before a text when it encodes, and takes it off when it decodes."""

    @classmethod
    def load(cls, config: EngineConfig, **overrides: Any) -> "Tokenizer":
        """`overrides` go to transformers' tokenizer."""
        try:
            return cls(_load_hf(config, overrides))
        except Exception as error:  # transformers raises all kinds
            raise ValueError(
                f"The tokenizer of {config.tokenizer or config.model} did not load ({one_line(error)}). "
                "Name another with the tokenizer option, or set skip_tokenizer_init and pass token ids. "
                f"A recent model may need `{UPGRADE_TRANSFORMERS}`."
            ) from error

    def encode(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        """A text that already starts with BOS gets no second one."""
        if any(len(text) > LONG_TEXT_LENGTH for text in texts):
            return [[*chain.from_iterable(self.encode_pieces(text, add_special_tokens))] for text in texts]
        encoded = self._encode(list(texts), add_special_tokens) if texts else []
        if add_special_tokens and (count := len(self.prefix_ids)):
            for token_ids in encoded:
                if token_ids[count : 2 * count] == self.prefix_ids:
                    del token_ids[:count]
        return encoded

    def encode_pieces(self, text: str, add_special_tokens: bool) -> Iterator[list[int]]:
        """`encode` for one text of any length, in bounded memory."""
        if len(text) <= LONG_TEXT_LENGTH:
            yield from self.encode([text], add_special_tokens)
            return
        pieces = encode_in_pieces(partial(self._encode, add_special_tokens=False), text)
        first = next(pieces)
        needs_prefix = add_special_tokens and first[: len(self.prefix_ids)] != self.prefix_ids
        yield self.prefix_ids + first if needs_prefix else first
        yield from pieces
        if add_special_tokens:
            yield self.suffix_ids.copy()

    def encode_one_end(self, text: str, add_special_tokens: bool, limit: int, keeps_end: bool) -> list[int]:
        """Of a text with more than `limit` tokens, this keeps only one end, which is still longer than `limit`."""
        prefix, suffix = (self.prefix_ids, self.suffix_ids) if add_special_tokens else ([], [])
        token_ids: list[int] = []
        for piece in self.encode_pieces(text, add_special_tokens):
            raise_if_cancelled()
            token_ids += piece
            if keeps_end:
                del token_ids[len(prefix) : -limit - 1]
            elif len(token_ids) > limit:
                return token_ids + suffix
        return token_ids

    def decode_pieces(self, token_ids: list[int]) -> Iterator[str]:
        """`decode` for any number of tokens, in bounded time and memory for each piece."""
        start = 0
        context: list[int] = []  # a token before the piece, so that the tokenizer does not drop the first space
        while start < len(token_ids):
            cuts = range(start + DECODE_PIECE_TOKENS, min(start + 2 * DECODE_PIECE_TOKENS, len(token_ids)))
            end = next((cut for cut in cuts if self._starts_character(token_ids[cut])), cuts.stop)
            yield self.decode(context + token_ids[start:end]).removeprefix(self.decode(context))
            start, last = end, token_ids[end - 1]
            context = [last if last in self.special_ids else self._anchor]

    def token_text(self, token_id: int) -> str:
        """A token's text in logprobs. Part of a character is written as escaped bytes, as OpenAI does."""
        data = self.token_bytes[token_id]
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _starts_character(self, token_id: int) -> bool:
        return not b"\x80" <= self.token_bytes[token_id] < b"\xc0"

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        """Calls the Rust tokenizer directly where it can, since transformers' wrapper takes a third of the time.

        Truncation and padding that the files or a user's call have set stay on, until a call of `hf` resets them.
        """
        hf, rust = self.hf, self._rust
        is_plain = rust is not None and not (rust.truncation or rust.padding)
        if is_plain and rust.encode_special_tokens == hf.split_special_tokens:
            return [each.ids for each in rust.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]
        wanted = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
        return hf(texts, add_special_tokens=add_special_tokens, **wanted)["input_ids"]


def _load_hf(config: EngineConfig, overrides: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer  # takes seconds, and an engine without a tokenizer never needs it

    name = config.tokenizer or config.model
    revision = config.tokenizer_revision or (None if config.tokenizer else config.revision)
    source = source_of(name, revision, config.download_dir)

    def read(file: str) -> dict[str, Any]:
        with suppress(Unreachable):  # transformers may not need the file
            return read_json(path) if (path := source.find(file)) else {}
        return {}

    model, settings = read("config.json"), read("tokenizer_config.json")
    if (settings.get("tokenizer_class") or model.get("model_type")) in ("ChatGLMTokenizer", "chatglm"):
        return _load_chatglm(source, model, settings)
    if settings.get("tokenizer_class") == "TikTokenTokenizer" and not (
        config.trust_remote_code or source.find("tokenizer.json")
    ):  # transformers would convert Kimi's vocabulary with another pattern for splitting text, and give other ids
        raise ValueError("it exists only as its authors' code. If you trust that code, pass trust_remote_code=True")
    # A folder in Mistral's own format has no settings, and without these transformers would add no BOS.
    special = TEKKEN_SETTINGS if not settings and read("tekken.json") else {}
    try:
        hf = AutoTokenizer.from_pretrained(
            source.location(),
            config=_minimal_config(name, model, settings),
            revision=revision,
            code_revision=config.code_revision,
            cache_dir=config.download_dir,
            local_files_only=source.offline,
            trust_remote_code=config.trust_remote_code,
            use_fast=config.tokenizer_mode != "slow",
            mistral_format=False,  # mistral_common's tokenizer would lack the chat template and the added tokens
            **special | overrides,
        )
    except Exception:
        check_tokenizer_files(source)  # transformers does not say which file is damaged
        raise
    # A multimodal model may keep its template in this file, which only transformers' processors read.
    hf.chat_template = hf.chat_template or read("chat_template.json").get("chat_template")
    return hf


def _load_chatglm(source: ModelSource, model: dict[str, Any], settings: dict[str, Any]) -> Any:
    from crosswind.text.chatglm import ChatGLMTokenizer

    if (pieces := source.find("tokenizer.model")) is None:
        raise ValueError("it has no tokenizer.model")
    template = settings.get("chat_template")
    with suppress(Unreachable):  # few checkpoints have this file, and a cached one must start without the network
        if path := source.find("chat_template.jinja"):
            template = path.read_text("utf-8")
    hf = ChatGLMTokenizer(pieces, template)
    if "chatglm2" in str(model.get("_name_or_path")).lower() and not template:
        hf.chat_template = None  # version 2 has the same pieces, but was not trained with the role tokens
    return hf


def _minimal_config(name: str, model: dict[str, Any], settings: dict[str, Any]) -> Any:
    """All that `AutoTokenizer` reads of the model's config when the tokenizer names a class of transformers' own.

    Given None, it builds the whole config, which imports sympy and much of `torch.distributed`. It still chooses the
    tokenizer's class, because it knows which published tokenizers name the wrong one.
    """
    from transformers import PretrainedConfig

    if "model_type" not in model or not settings.get("tokenizer_class") or "auto_map" in settings:
        return None
    return PretrainedConfig(name_or_path=name, model_type=model["model_type"], model_name=model.get("model_name"))


def _rust_tokenizer(hf: Any) -> Any:
    """The Rust tokenizer behind `hf`. None if there is none, or if the class overrides how it is called."""
    from transformers import PreTrainedTokenizerFast

    methods = ("__call__", "_encode_plus", "_batch_encode_plus")
    same = all(getattr(type(hf), method, None) is getattr(PreTrainedTokenizerFast, method, None) for method in methods)
    return hf.backend_tokenizer if same and isinstance(hf, PreTrainedTokenizerFast) else None


def _decoder(hf: Any) -> Callable[[list[int]], str]:
    if backend := getattr(hf, "backend_tokenizer", None):
        return partial(backend.decode, skip_special_tokens=False)  # several times as fast as going through `hf`
    size = len(hf)
    return lambda ids: hf.decode([i for i in ids if i < size], clean_up_tokenization_spaces=False)


def _token_bytes(hf: Any, decode: Callable[[list[int]], str], anchor: int, anchor_text: str, token_id: int) -> bytes:
    """Decodes it after another token, to keep a leading space. Part of a character is read from the token's name."""
    text = decode([anchor, token_id]).removeprefix(anchor_text)
    if REPLACEMENT in text:
        name = hf.convert_ids_to_tokens(token_id)
        if isinstance(name, bytes):
            return name
        if match := BYTE_FALLBACK.fullmatch(name):
            return bytes.fromhex(match[1])
        if all(character in BYTE_OF_CHARACTER for character in name):
            return bytes(BYTE_OF_CHARACTER[character] for character in name)
    return text.encode()
