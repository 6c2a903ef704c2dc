"""compressed-tensors, as llmcompressor writes it: integers or FP8, with a scheme for each group of modules."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from crosswind.backend import StoredLinear, WeightFormat
from crosswind.weights.formats.settings import (
    ACTIVATION_SCALES,
    CACHE_SCALES,
    Grouping,
    block_shape,
    choice,
    group_size,
    pattern,
    refusal,
    tables,
)


class _Integers(NamedTuple):
    grouping: Grouping
    symmetric: bool
    act_order: bool
    in_words: bool
    """Codes are packed into int32, or else each is an int8."""


class _Floats(NamedTuple):
    block: tuple[int, int] | None


class CompressedTensors(WeightFormat):
    name = "compressed-tensors"
    aliases = ("compressed_tensors",)
    ignored = (".weight_shape", *ACTIVATION_SCALES, *CACHE_SCALES)

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        if settings.get("transform_config"):
            raise refusal("transform_config", "set", "weights that need no transform")
        if isinstance(sparsity := settings.get("sparsity_config"), Mapping):
            choice(sparsity, "format", "dense")
        self._schemes = {
            target: _scheme(group["weights"], group.get("format") or settings.get("format"))
            for group in tables(settings, "config_groups").values()
            if group.get("weights")
            for target in _targets(group)
        }
        self._patterns = {
            pattern("targets", target[3:]): target for target in sorted(self._schemes) if target.startswith("re:")
        }

    def read(self, stored: StoredLinear) -> Any:
        from crosswind.weights import repacking

        if stored.has("weight", "float"):
            return None
        # The most specific target wins: a module's name, then a pattern, then its class.
        matching = (target for modules, target in self._patterns.items() if modules.matches(stored.name))
        targets = (stored.name, *matching, "Linear", "Embedding")
        match next((self._schemes[target] for target in targets if target in self._schemes), None):
            case _Floats(block):
                return repacking.fp8_weight(stored, "weight_scale", block)
            case _Integers() as scheme:
                return _read_integers(stored, scheme)
        raise ValueError(f"{stored.name} is not stored dense, yet none of the checkpoint's config_groups targets it.")

    def random(self, outputs: int, inputs: int, generator: Any) -> Any:
        from crosswind.weights.dummy import random_fp8, random_int

        match next(iter(self._schemes.values()), None):
            case _Floats(block):
                return random_fp8(outputs, inputs, generator, block)
            case _Integers(grouping):
                return random_int(outputs, inputs, generator, grouping)
        return random_int(outputs, inputs, generator, Grouping(4, 128))


def _targets(group: Mapping[str, Any]) -> list[str]:
    targets = group.get("targets")
    if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
        raise refusal("targets", targets, "a list of names")
    return targets


def _scheme(weights: Any, layout: Any) -> _Integers | _Floats:
    if not isinstance(weights, Mapping):
        raise refusal("weights", weights, "a table")
    if choice(weights, "type", "int", "float") == "int":
        in_words = choice({"format": layout}, "format", "pack-quantized", "int-quantized") == "pack-quantized"
        size = group_size(weights) if choice(weights, "strategy", "group", "channel") == "group" else -1
        grouping = Grouping(choice(weights, "num_bits", *(4, 8) if in_words else (8,)), size)
        act_order = weights.get("actorder") in ("group", True)
        return _Integers(grouping, choice(weights, "symmetric", True, False), act_order, in_words)
    choice({"format": layout}, "format", "float-quantized", "naive-quantized")
    choice(weights, "num_bits", 8)
    choice(weights, "symmetric", True)
    in_blocks = choice(weights, "strategy", "tensor", "channel", "block") == "block"
    return _Floats(block_shape(weights, "block_structure") if in_blocks else None)


def _read_integers(stored: StoredLinear, scheme: _Integers) -> Any:
    """Codes and zeros are signed, and in words have half their range added. In their difference that cancels."""
    from crosswind.weights import repacking

    grouping = scheme.grouping
    bits, groups = grouping.bits, grouping.count(stored.inputs)

    def from_int8(suffix: str, width: int) -> Any:
        return stored.tensor(suffix, "int8", (stored.outputs, width))[stored.rows].byte() + 2 ** (bits - 1)

    if scheme.in_words:
        codes = stored.tensor("weight_packed", "int32", (stored.outputs, grouping.words(stored.inputs)))
        values = repacking.unpack_int32(codes[stored.rows], bits, stored.columns, stored.device)
    else:
        values = from_int8("weight", stored.inputs)[:, stored.columns].to(stored.device)
    if stored.has("weight_zero_point", "int8"):  # beside words too, in early versions
        zeros = from_int8("weight_zero_point", groups)
    elif scheme.symmetric:
        zeros = values.new_full((len(values), groups), 2 ** (bits - 1))
    else:
        words = stored.tensor("weight_zero_point", "int32", (grouping.words(stored.outputs), groups))
        zeros = repacking.unpack_int32(words.T, bits, stored.rows, stored.device).T
    scales = stored.tensor("weight_scale", "float", (stored.outputs, groups))[stored.rows]
    group_index = "weight_g_idx" if scheme.act_order or stored.has("weight_g_idx") else None
    return repacking.int_weight(stored, grouping, values, scales, zeros, group_index)
