"""The encoder families as data. They share BERT's layer, and differ in their names and in how they encode positions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from crosswind.backend import DecoderSpec, Rope, Storage
from crosswind.checks import wrong
from crosswind.config_readers import MAX_HEAD_SIZE, MAX_LAYERS, Config, read_choice, read_float, read_int, require
from crosswind.weights.table import ModuleSpec, Rows, norm_module

ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu")
DISTANCE_BUCKETS = 32


@dataclass(frozen=True)
class EncoderFamily:
    storage: Storage
    classifier: tuple[str, str, str] = ("classifier.dense", "Tanh", "classifier.out_proj")
    """A sequence classifier's head: the name of a square linear layer, its activation, and the name of the last."""
    token_types: bool = True
    after_padding: bool = False
    """Positions are counted from one past the padding token's id, and padding tokens are not counted."""
    relative_bias: bool = False
    """A learned term for each distance is added to the attention scores."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """How its `config.json` spells BERT's keys."""


def _storage(prefix: str, layer: str, **in_layer: tuple[str, ...]) -> Storage:
    modules: dict[str, tuple[str, ...]] = {
        "embedding": (f"{prefix}.embeddings.word_embeddings",),
        "position_embedding": (f"{prefix}.embeddings.position_embeddings",),
        "token_type_embedding": (f"{prefix}.embeddings.token_type_embeddings",),
        "embedding_norm": (f"{prefix}.embeddings.LayerNorm",),
        "relative_bias": (f"{prefix}.encoder.relative_attention_bias",),
    }
    modules |= {module: tuple(f"{prefix}.{layer}.{name}" for name in names) for module, names in in_layer.items()}
    heads = rf"(?!({prefix}\.)?(embeddings|encoder|transformer)\.)"  # all else, such as the pooler, is a head
    return Storage(modules, optional_prefix=f"{prefix}.", ignored=(".position_ids", ".token_type_ids"), skipped=heads)


_BERT_MLP = {"up": ("intermediate.dense",), "down": ("output.dense",), "mlp_norm": ("output.LayerNorm",)}
_BERT_LAYER = {
    "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attention_out": ("attention.output.dense",),
    "attention_norm": ("attention.output.LayerNorm",),
    **_BERT_MLP,
}
_MPNET_LAYER = {
    "qkv": ("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    "attention_out": ("attention.attn.o",),
    "attention_norm": ("attention.LayerNorm",),
    **_BERT_MLP,
}
_DISTILBERT_LAYER = {
    "qkv": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    "attention_out": ("attention.out_lin",),
    "attention_norm": ("sa_layer_norm",),
    "up": ("ffn.lin1",),
    "down": ("ffn.lin2",),
    "mlp_norm": ("output_layer_norm",),
}
_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "hidden_act": "activation",
}
_ROBERTA = EncoderFamily(_storage("roberta", "encoder.layer.{}", **_BERT_LAYER), after_padding=True)

ENCODERS = {
    "bert": EncoderFamily(
        _storage("bert", "encoder.layer.{}", **_BERT_LAYER), classifier=("bert.pooler.dense", "Tanh", "classifier")
    ),
    "camembert": _ROBERTA,
    "distilbert": EncoderFamily(
        _storage("distilbert", "transformer.layer.{}", **_DISTILBERT_LAYER),
        classifier=("pre_classifier", "ReLU", "classifier"),
        token_types=False,
        keys=_DISTILBERT_KEYS,
    ),
    "mpnet": EncoderFamily(
        _storage("mpnet", "encoder.layer.{}", **_MPNET_LAYER), token_types=False, after_padding=True, relative_bias=True
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}
"""By `model_type`."""


@dataclass(frozen=True)
class EncoderSpec:
    family: EncoderFamily
    sizes: DecoderSpec
    """What the engine is told. It has no layers, because an encoder's layers have no KV cache."""
    num_layers: int
    activation: str
    token_types: int
    padding_id: int | None
    """Given if positions are counted from it."""

    def modules(self) -> Iterator[ModuleSpec]:
        sizes, hidden, inner = self.sizes, self.sizes.hidden_size, self.sizes.intermediate_size
        positions = sizes.max_positions + (0 if self.padding_id is None else self.padding_id + 1)
        tables = {
            "embedding": sizes.vocab_size,
            "position_embedding": positions,
            "token_type_embedding": self.token_types,
        }
        yield from (ModuleSpec(name, "embedding", (Rows(size),), hidden) for name, size in tables.items() if size)
        yield norm_module("embedding_norm", hidden, bias=True)
        if self.family.relative_bias:
            yield ModuleSpec("relative_bias", "embedding", (Rows(DISTANCE_BUCKETS),), sizes.num_heads)
        in_layer = (
            ModuleSpec("qkv", "projection", (Rows(hidden),) * 3, hidden, bias=True),
            ModuleSpec("attention_out", "projection", (Rows(hidden),), hidden, bias=True),
            norm_module("attention_norm", hidden, bias=True),
            ModuleSpec("up", "projection", (Rows(inner),), hidden, bias=True),
            ModuleSpec("down", "projection", (Rows(hidden),), inner, bias=True),
            norm_module("mlp_norm", hidden, bias=True),
        )
        yield from (replace(module, layer=layer) for layer in range(self.num_layers) for module in in_layer)


def describe_encoder(config: Config) -> EncoderSpec:
    """From `config.json`. Raises `ValueError` for a setting that the encoder would not reproduce."""
    family = ENCODERS[config["model_type"]]

    def key(name: str) -> str:
        return family.keys.get(name, name)

    require(config, position_embedding_type=["absolute"], relative_attention_num_buckets=[DISTANCE_BUCKETS])
    require(config, is_decoder=[False], add_cross_attention=[False])
    hidden, heads = read_int(config, key("hidden_size")), read_int(config, key("num_attention_heads"))
    if hidden % heads or hidden // heads > MAX_HEAD_SIZE:
        raise wrong(key("hidden_size"), f"{key('num_attention_heads')} times a number up to {MAX_HEAD_SIZE}", hidden)
    padding_id = read_int(config, "pad_token_id", 1, low=0) if family.after_padding else None
    skipped = 0 if padding_id is None else padding_id + 1
    sizes = DecoderSpec(
        vocab_size=read_int(config, "vocab_size"),
        hidden_size=hidden,
        intermediate_size=read_int(config, key("intermediate_size")),
        num_layers=0,
        num_heads=heads,
        num_kv_heads=heads,
        head_size=hidden // heads,
        max_positions=read_int(config, "max_position_embeddings", low=skipped + 1) - skipped,
        norm_eps=read_float(config, "layer_norm_eps", 1e-12),
        rope=Rope((0.0,) * (hidden // heads // 2)),
    )
    num_layers = read_int(config, key("num_hidden_layers"), high=MAX_LAYERS)
    activation = read_choice(config, key("hidden_act"), *ACTIVATIONS)
    token_types = read_int(config, "type_vocab_size", 2) if family.token_types else 0
    return EncoderSpec(family, sizes, num_layers, activation, token_types, padding_id)
