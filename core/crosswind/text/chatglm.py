"""ChatGLM3's tokenizer, read from its SentencePiece file alone, so that the code published beside it never runs."""

from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from transformers import AddedToken, PreTrainedTokenizer

EXTRA_TOKENS = (
    *("[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"),
    *("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
)
"""Their ids follow SentencePiece's. The authors' `sop` and `eop` have no brackets, so they would match inside words."""
PREFIX_TOKENS = ("[gMASK]", "<sop>")
ESCAPE = "\N{COMBINING GRAPHEME JOINER}"
"""Put inside a control token's text, it keeps the token from being matched. JSON and `repr` leave it as it is."""

CHAT_TEMPLATE = r"""
{%- macro turn(role, metadata, content) -%}
    {{- '<|' ~ role ~ '|>' ~ metadata ~ '\n' ~ (' ' ~ content if content else '') -}}
{%- endmacro -%}
{{- '[gMASK]<sop>' -}}
{%- if tools -%}
    {%- set task = 'Answer the following questions as best as you can. You have access to the following tools:' -%}
    {%- set functions = tools | map(attribute='function') | list if tools[0].function else tools -%}
    {{- turn('system', '', task ~ '\n' ~ functions | tojson(indent=4)) -}}
{%- endif -%}
{%- for message in messages -%}
    {%- set role = 'observation' if message.role == 'tool' else message.role -%}
    {%- if role not in ['system', 'user', 'assistant', 'observation'] -%}
        {{- raise_exception('ChatGLM3 has no role ' ~ role) -}}
    {%- endif -%}
    {%- set listed = '\n' ~ message.tools | tojson(indent=4) if message.tools else '' -%}
    {%- if message.content or not message.tool_calls -%}
        {{- turn(role, message.metadata or '', (message.content or '') ~ listed) -}}
    {%- endif -%}
    {%- for call in message.tool_calls or [] -%}
        {%- set arguments -%}
            {%- for name, value in call.function.arguments.items() -%}
                {{- '%s=%r' | format(name, value) ~ ('' if loop.last else ', ') -}}
            {%- endfor -%}
        {%- endset -%}
        {{- turn(role, call.function.name, '```python\ntool_call(' ~ arguments ~ ')\n```') -}}
    {%- endfor -%}
{%- endfor -%}
{{- '<|assistant|>' if add_generation_prompt -}}
"""
"""In training, a turn's first line and its content were encoded separately, so each has SentencePiece's leading
space. The template writes the second, and the tokenizer adds the first."""


class ChatGLMTokenizer(PreTrainedTokenizer):  # type: ignore[misc]
    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012
    ends_of_turn = ("<|user|>", "<|observation|>")
    """The model ends its turn by starting the next one. No file of the checkpoint lists these as EOS."""

    def __init__(self, path: Path, chat_template: str | None = None) -> None:
        """Our template replaces the published one, which lacks tools and metadata. Any other template is kept."""
        self.pieces = pieces = SentencePieceProcessor(model_file=str(path))
        controls = (pieces.unk_id(), pieces.bos_id(), pieces.eos_id())
        special = {token_id: pieces.id_to_piece(token_id) for token_id in controls if token_id >= 0}
        special |= dict(enumerate(EXTRA_TOKENS, len(pieces)))
        super().__init__(
            added_tokens_decoder={i: AddedToken(name, special=True, normalized=False) for i, name in special.items()},
            unk_token=special[pieces.unk_id()],
            pad_token=special[pieces.unk_id()],
            eos_token=special[pieces.eos_id()],
            padding_side="left",
            chat_template=chat_template if chat_template and "[gMASK]sop<|{{" not in chat_template else CHAT_TEMPLATE,
        )
        self._escaped = {name: name[0] + ESCAPE + name[1:] for name in special.values()}

    def escape_control_tokens(self, value: Any) -> Any:
        """To this model, a role's marker within a message is plain text. Escapes it in every string within `value`."""
        if isinstance(value, Mapping):
            return {self.escape_control_tokens(key): self.escape_control_tokens(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.escape_control_tokens, value))
        if isinstance(value, str):
            for name, escaped in self._escaped.items():
                value = value.replace(name, escaped)
        return value

    @property
    def vocab_size(self) -> int:
        return len(self.pieces) + len(EXTRA_TOKENS)

    def get_vocab(self) -> dict[str, int]:
        names = [*self.pieces.id_to_piece(list(range(len(self.pieces)))), *EXTRA_TOKENS]
        return {name: token_id for token_id, name in enumerate(names)}

    def prepare_for_tokenization(self, text: str, **options: Any) -> tuple[str, dict[str, Any]]:
        return text.replace("[gMASK]sop", "".join(PREFIX_TOKENS)), options

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        return [*self.convert_tokens_to_ids(list(PREFIX_TOKENS)), *token_ids_0, *(token_ids_1 or [])]

    def get_special_tokens_mask(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None, already_has_special_tokens: bool = False
    ) -> list[int]:
        if not already_has_special_tokens:
            token_ids_0 = self.build_inputs_with_special_tokens(token_ids_0, token_ids_1)
        return [int(token_id in self._added_tokens_decoder) for token_id in token_ids_0]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self._decode(self.convert_tokens_to_ids(tokens))

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory, f"{filename_prefix}-tokenizer.model" if filename_prefix else "tokenizer.model")
        path.write_bytes(self.pieces.serialized_model_proto())
        return (str(path),)

    def _tokenize(self, text: str) -> list[str]:
        for name, escaped in self._escaped.items():
            text = text.replace(escaped, name)
        return list(self.pieces.encode(text, out_type=str))

    def _convert_token_to_id(self, token: str) -> int:
        return int(self.pieces.piece_to_id(token))

    def _convert_id_to_token(self, index: int) -> str:
        """The model's vocabulary is padded, so it has ids that are no token."""
        return str(self.pieces.id_to_piece(index)) if 0 <= index < len(self.pieces) else ""

    def _decode(self, token_ids: int | list[int], skip_special_tokens: bool = False, **_: Any) -> str:
        added, size, texts = self._added_tokens_decoder, len(self.pieces), []
        for special, run in groupby([token_ids] if isinstance(token_ids, int) else token_ids, added.__contains__):
            if not special:
                texts.append(self.pieces.decode([token_id for token_id in run if token_id < size]))
            elif not skip_special_tokens:
                texts.extend(added[token_id].content for token_id in run)
        return "".join(texts)
