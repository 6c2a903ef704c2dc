"""compressed-tensors, as llmcompressor writes it: integers, FP8 or FP4, with a scheme for each group of modules."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from crosswind.backend import Feature, StoredLinear, WeightFormat
from crosswind.checks import wrong
from crosswind.config_readers import Config, read_choice, read_names, read_section
from crosswind.weights.formats.common import (
    ACTIVATION_SCALES,
    CACHE_SCALES,
    Grouping,
    module_pattern,
    read_block_shape,
    read_group_size,
    read_sections,
)


class _IntScheme(NamedTuple):
    grouping: Grouping
    symmetric: bool
    act_order: bool
    packed: bool
    """Codes are packed into int32, or else each is an int8."""


class _Fp8Scheme(NamedTuple):
    block: tuple[int, int] | None


class _Fp4Scheme(NamedTuple):
    is_mx: bool


class CompressedTensors(WeightFormat):
    name = "compressed-tensors"
    aliases = ("compressed_tensors",)
    ignored = (".weight_shape", ".input_global_scale", *ACTIVATION_SCALES, *CACHE_SCALES)

    def __init__(self, settings: Config) -> None:
        super().__init__(settings)
        if transforms := settings.get("transform_config"):
            raise wrong("transform_config", "empty", transforms)
        if isinstance(sparsity := settings.get("sparsity_config"), Mapping):
            read_choice(sparsity, "format", "dense")
        self._schemes = {
            target: _scheme(read_section(group, "weights"), group.get("format") or settings.get("format"))
            for group in read_sections(settings, "config_groups").values()
            if group.get("weights")
            for target in read_names(group, "targets")
        }
        self._patterns = {
            module_pattern("targets", target[3:]): target
            for target in sorted(self._schemes)
            if target.startswith("re:")
        }
        if any(isinstance(scheme, _Fp4Scheme) for scheme in self._schemes.values()):
            self.features = frozenset({Feature.FP4})

    def read(self, stored: StoredLinear) -> Any:
        from crosswind.weights import repacking

        if stored.has("weight", "float"):
            return None
        # The most specific target wins: a module's name, then a pattern, then its class.
        matching = (target for modules, target in self._patterns.items() if modules.matches(stored.name))
        targets = (stored.name, *matching, "Linear", "Embedding")
        match next((self._schemes[target] for target in targets if target in self._schemes), None):
            case _Fp8Scheme(block):
                return repacking.fp8_weight(stored, "weight_scale", block)
            case _Fp4Scheme(is_mx):
                scale = None if is_mx else 1 / stored.tensor("weight_global_scale", "float", (), (1,)).float()
                return repacking.fp4_weight(stored, "weight_packed", scale)
            case _IntScheme() as scheme:
                return _read_integers(stored, scheme)
        raise ValueError(f"{stored.name} is not stored dense, yet none of the checkpoint's config_groups targets it.")

    def random(self, outputs: int, inputs: int, generator: Any) -> Any:
        from crosswind.weights.dummy import random_fp4, random_fp8, random_int

        match next(iter(self._schemes.values()), None):
            case _Fp8Scheme(block):
                return random_fp8(outputs, inputs, generator, block)
            case _Fp4Scheme(is_mx):
                return random_fp4(outputs, inputs, generator, is_mx)
            case _IntScheme(grouping):
                return random_int(outputs, inputs, generator, grouping)
        return random_int(outputs, inputs, generator, Grouping(4, 128))


def _scheme(weights: Config, layout: Any) -> _IntScheme | _Fp8Scheme | _Fp4Scheme:
    if read_choice(weights, "type", "int", "float") == "int":
        packed = read_choice({"format": layout}, "format", "pack-quantized", "int-quantized") == "pack-quantized"
        size = read_group_size(weights) if read_choice(weights, "strategy", "group", "channel") == "group" else -1
        grouping = Grouping(read_choice(weights, "num_bits", *(4, 8) if packed else (8,)), size)
        act_order = weights.get("actorder") in ("group", True)
        return _IntScheme(grouping, read_choice(weights, "symmetric", True, False), act_order, packed)
    read_choice(weights, "symmetric", True)
    if read_choice(weights, "num_bits", 8, 4) == 4:
        layouts = "nvfp4-pack-quantized", "mxfp4-pack-quantized"
        is_mx = read_choice({"format": layout}, "format", *layouts) == layouts[1]
        read_choice(weights, "group_size", 32 if is_mx else 16)
        return _Fp4Scheme(is_mx)
    read_choice({"format": layout}, "format", "float-quantized", "naive-quantized")
    in_blocks = read_choice(weights, "strategy", "tensor", "channel", "block") == "block"
    return _Fp8Scheme(read_block_shape(weights, "block_structure") if in_blocks else None)


def _read_integers(stored: StoredLinear, scheme: _IntScheme) -> Any:
    """Codes and zeros are signed. Packed ones are stored with half their range added, which cancels in code - zero."""
    from crosswind.weights import repacking

    grouping = scheme.grouping
    bits, groups = grouping.bits, grouping.count(stored.inputs)

    def from_int8(suffix: str, width: int) -> Any:
        return stored.tensor(suffix, "int8", (stored.outputs, width))[stored.rows].byte() + 2 ** (bits - 1)

    if scheme.packed:
        codes = stored.tensor("weight_packed", "int32", (stored.outputs, grouping.words(stored.inputs)))
        values = repacking.unpack_int32(codes[stored.rows], bits, stored.columns, stored.device)
    else:
        values = from_int8("weight", stored.inputs)[:, stored.columns].to(stored.device)
    if stored.has("weight_zero_point", "int8"):  # early versions stored it unpacked, even beside packed codes
        zeros = from_int8("weight_zero_point", groups)
    elif scheme.symmetric:
        zeros = values.new_full((len(values), groups), 2 ** (bits - 1))
    else:
        words = stored.tensor("weight_zero_point", "int32", (grouping.words(stored.outputs), groups))
        zeros = repacking.unpack_int32(words.T, bits, stored.rows, stored.device).T
    scales = stored.tensor("weight_scale", "float", (stored.outputs, groups))[stored.rows]
    group_index = "weight_g_idx" if scheme.act_order or stored.has("weight_g_idx") else None
    return repacking.int_weight(stored, grouping, values, scales, zeros, group_index)
