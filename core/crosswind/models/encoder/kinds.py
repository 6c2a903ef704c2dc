"""The kinds of encoder as data. They share BERT's layer, and differ in names and in how they tell positions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from crosswind.backend import DecoderSpec, Rope
from crosswind.models.settings import LARGEST_HEAD, MOST_LAYERS, count, number, require

ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu")


@dataclass(frozen=True)
class Kind:
    prefix: str
    """What names start with in a checkpoint that was saved with a head."""
    layer: str
    """`{}` is the layer's number."""
    modules: tuple[str, ...]
    """Within a layer: query, key, value, attention's output and its norm; up, down and their norm."""
    token_types: bool = True
    after_padding: bool = False
    """Positions are counted from one past the padding token's id, and pass over that token."""
    relative_bias: str | None = None
    """The table of what is added to an attention score for each distance."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """How its `config.json` spells BERT's keys."""


def _modules(names: str) -> tuple[str, ...]:
    return tuple(names.split())


BERT = Kind(
    "bert.",
    "encoder.layer.{}",
    _modules(
        "attention.self.query attention.self.key attention.self.value attention.output.dense "
        "attention.output.LayerNorm intermediate.dense output.dense output.LayerNorm"
    ),
)
ROBERTA = replace(BERT, prefix="roberta.", after_padding=True)
DISTILBERT = Kind(
    "distilbert.",
    "transformer.layer.{}",
    _modules(
        "attention.q_lin attention.k_lin attention.v_lin attention.out_lin "
        "sa_layer_norm ffn.lin1 ffn.lin2 output_layer_norm"
    ),
    token_types=False,
    keys={
        "hidden_size": "dim",
        "intermediate_size": "hidden_dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "hidden_act": "activation",
    },
)
MPNET = Kind(
    "mpnet.",
    "encoder.layer.{}",
    _modules(
        "attention.attn.q attention.attn.k attention.attn.v attention.attn.o "
        "attention.LayerNorm intermediate.dense output.dense output.LayerNorm"
    ),
    token_types=False,
    after_padding=True,
    relative_bias="encoder.relative_attention_bias",
)
KINDS = {
    "bert": BERT,
    "camembert": ROBERTA,
    "distilbert": DISTILBERT,
    "mpnet": MPNET,
    "roberta": ROBERTA,
    "xlm-roberta": ROBERTA,
}
"""By `model_type`."""


@dataclass(frozen=True)
class EncoderSpec:
    kind: Kind
    sizes: DecoderSpec
    """What the engine is told. It has no layers, because none of an encoder's has a KV cache."""
    num_layers: int
    activation: str
    token_types: int
    padding_id: int | None
    """Given if positions are counted from it."""


def describe_encoder(config: Mapping[str, Any]) -> EncoderSpec:
    """From `config.json`. Raises `ValueError` for a setting that the encoder would not reproduce."""
    kind = KINDS[config["model_type"]]

    def key(name: str) -> str:
        return kind.keys.get(name, name)

    require(config, **{key("hidden_act"): ACTIVATIONS}, position_embedding_type=["absolute"])
    require(config, is_decoder=[False], add_cross_attention=[False], relative_attention_num_buckets=[32])
    hidden, heads = count(config, key("hidden_size")), count(config, key("num_attention_heads"))
    if hidden % heads or hidden // heads > LARGEST_HEAD:
        raise ValueError(
            f"In config.json, {key('hidden_size')} must be {key('num_attention_heads')} times "
            f"a whole number up to {LARGEST_HEAD}."
        )
    padding_id = count(config, "pad_token_id", 1, least=0) if kind.after_padding else None
    skipped = 0 if padding_id is None else padding_id + 1
    sizes = DecoderSpec(
        vocab_size=count(config, "vocab_size"),
        hidden_size=hidden,
        intermediate_size=count(config, key("intermediate_size")),
        num_layers=0,
        num_heads=heads,
        num_kv_heads=heads,
        head_size=hidden // heads,
        max_positions=count(config, "max_position_embeddings", least=skipped + 1) - skipped,
        norm_eps=number(config, "layer_norm_eps", 1e-12),
        rope=Rope((0.0,) * (hidden // heads // 2)),
    )
    num_layers = count(config, key("num_hidden_layers"), most=MOST_LAYERS)
    activation = config.get(key("hidden_act")) or "gelu"
    token_types = count(config, "type_vocab_size", 2) if kind.token_types else 0
    return EncoderSpec(kind, sizes, num_layers, activation, token_types, padding_id)
