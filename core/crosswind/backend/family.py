"""A family of models as data: how to describe one from its `config.json`, and where its checkpoint keeps things."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from crosswind.backend.model import DecoderSpec


@dataclass(frozen=True)
class Storage:
    """How a checkpoint keeps the decoder's modules."""

    modules: Mapping[str, tuple[str, ...]]
    """For each of the decoder's modules, the checkpoint's modules that stack into it.

    The first `{}` in a name is the layer's number, and the second is the expert's. Parts that have the same name,
    or a single name for all of them, are stacked in one tensor already. If the name of an expert's module has no second
    `{}`, it is that of one tensor, [experts, outputs, inputs]. A norm with no name has no stored weight.
    """
    alternatives: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Names that some of the family's checkpoints have in place of those in `modules`."""
    transposed: bool = False
    """The layers' dense matrices are [inputs, outputs], as GPT-2's are."""
    optional_prefix: str = ""
    """The start of names in `modules` that a checkpoint may leave off."""
    ignored: tuple[str, ...] = ()
    """The name endings of stored tensors that are not weights, such as attention masks."""
    _: KW_ONLY
    other_prefixes: tuple[str, ...] = ()
    """What a checkpoint may have in place of `optional_prefix`, such as "model.language_model."."""
    skipped: str | None = None
    """A regular expression that matches the start of the names of unused parts, such as a vision tower."""
    interleaved: tuple[str, ...] = ()
    """The modules whose stacked parts alternate, head by head, or in an MLP row by row."""
    transposed_experts: bool = False
    """A tensor of all the experts may be [experts, inputs, outputs]. The checkpoint's shapes show whether it is."""
    plain_norms: tuple[str, ...] = ()
    """The norms to which `norm_offset` is not added."""


@dataclass(frozen=True)
class Family:
    """How to read one kind of checkpoint."""

    model_type: str
    """As `config.json` spells it."""
    describe: Callable[[Mapping[str, Any]], DecoderSpec]
    """From `config.json`. Raises `ValueError` for a setting that the decoder would not reproduce.

    If the model has LongRoPE, the option `max_model_len` is added to the config.
    """
    storage: Storage
    _: KW_ONLY
    since: int = 1
    """Above 1 for a type that ran through transformers before this version of the contract gave it a family.

    It still runs that way on a backend of an earlier version, and whenever `describe` refuses it.
    """
    storage_for: Callable[[DecoderSpec], Storage] | None = None
    """For a family whose names depend on the model. Its result replaces `storage`."""
