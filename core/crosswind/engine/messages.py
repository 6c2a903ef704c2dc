"""What goes into an engine and what comes out. All of it is plain data that can be sent to another process."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from crosswind.backend.adapter import Adapter, AdapterTargets
from crosswind.backend.features import Feature
from crosswind.backend.media import MediaItem
from crosswind.backend.pooling import Pooling
from crosswind.backend.step import TopLogprobs
from crosswind.models.classifier import Classifier
from crosswind.models.vision.families import VisionInfo
from crosswind.sampling_params import SamplingParams

FinishReason = Literal["stop", "length"]


class BeamSearchConfig(NamedTuple):
    """A hypothesis's score is its logprob, divided by its length to the power of `length_penalty`."""

    width: int
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    token_bytes: Sequence[bytes] = ()
    """The text of each token, if there are stop strings. A beam that completes one is finished."""
    reasoning_tags: tuple[bytes, bytes] | None = None
    """If the output may begin with reasoning, in which nothing stops. The first is empty if the prompt has it."""


@dataclass(slots=True)
class NewRequest:
    """One sequence. The sender has checked it: the ids are in the vocabulary, and there is room for output."""

    request_id: int
    prompt_token_ids: list[int]
    params: SamplingParams
    """How tokens are sampled and reported. The fields below replace its seed, `max_tokens` and stop ids."""
    seed: int
    """In [0, 2**63)."""
    max_tokens: int
    """At least 1. The output also ends at `max_model_len`."""
    stop_token_ids: tuple[int, ...] = ()
    """Every token that ends it, EOS included."""
    priority: int = 0
    cache_salt: str | None = None
    """Only requests with the same salt share cached blocks."""
    sibling_group: int | None = None
    """Equal for all choices of one prompt, which have the same prompt, stop ids, salt and adapter.

    They share the prompt's blocks even when the prefix cache is off, and its memory if they are added consecutively.
    """
    adapter: Adapter | None = None
    constraint: Any = None
    """Plain data that says which tokens may be drawn. Only the engine's `Grammars` read it."""
    beams: BeamSearchConfig | None = None
    """The request then yields a `BeamSearchResult` in place of tokens. The search applies penalties and stops."""
    streamed: bool = False
    """A client waits for each token, so steps are kept short while this request decodes."""
    media: tuple[MediaItem, ...] = ()
    """The prompt's images and given embeddings, in order. They lie within the prompt, and do not overlap."""


class RequestStarted(NamedTuple):
    """A request was scheduled for the first time."""

    request_id: int
    time: float
    num_cached_tokens: int


class Token(NamedTuple):
    """A request's next token. With `prompt_logprobs`, the prompt's tokens from the second on come first."""

    request_id: int
    token_id: int
    logprob: float
    top: TopLogprobs | None
    finish_reason: FinishReason | None


class Hypothesis(NamedTuple):
    tokens: list[Token]
    """The last token has the finish reason."""
    score: float


class BeamSearchResult(NamedTuple):
    request_id: int
    hypotheses: list[Hypothesis]
    """Best first, and one for each beam."""


class EmbeddingResult(NamedTuple):
    """The only output of a request to a pooling model."""

    request_id: int
    vector: bytes
    """float32: the embedding, or a classifier's logits."""


class RequestFailure(NamedTuple):
    request_id: int
    reason: str
    no_allowed_token: bool = False
    """The request's own constraints or logits processors failed, so it is not an error of the engine."""


@dataclass(slots=True)
class EngineOutputs:
    """The outputs of one call of `Engine.step`. Read them in the order of these fields."""

    started: list[RequestStarted] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    partial_beam_results: list[BeamSearchResult] = field(default_factory=list)
    """A large result comes over several steps, in order. Only its last part is in `beam_results`."""
    beam_results: list[BeamSearchResult] = field(default_factory=list)
    embeddings: list[EmbeddingResult] = field(default_factory=list)
    failed: list[RequestFailure] = field(default_factory=list)


@dataclass(frozen=True)
class EngineInfo:
    """What was decided at start-up."""

    device: str
    dtype: str
    vocab_size: int
    max_model_len: int
    block_size: int
    num_blocks: int
    num_host_blocks: int
    prefix_caching: bool
    scores_prompts: bool
    """Whether the backend can give `prompt_logprobs`."""
    generation_config: dict[str, Any]
    """The model's `generation_config.json`. Its `eos_token_id` is always a list, which includes `config.json`'s."""
    features: frozenset[Feature] = frozenset()
    pooling: Pooling | None = None
    """Set if the engine embeds or classifies. It then cannot generate."""
    adapter_targets: AdapterTargets | None = None
    """None if LoRA is off."""
    classifier: Classifier | None = None
    reads_token_types: bool = False
    """The backend's `ModelRunner.reads_token_types`."""
    vision: VisionInfo | None = None
    """Set if the engine takes images."""
    why_no_images: str = "This model takes no images."
    embedding_size: int = 0
    """The width of the embeddings that a prompt may have in place of tokens, or 0 if it may have none."""
    num_states: int = 0
    """The slots for the state of recurrent layers."""
    num_host_states: int = 0


@dataclass(slots=True)
class EngineStats:
    """The queues and the cache now, and totals since the start."""

    running: int = 0
    swapped: int = 0
    waiting: int = 0
    used_blocks: int = 0
    used_host_blocks: int = 0
    steps: int = 0
    computed_tokens: int = 0
    preemptions: int = 0
    prefix_queries: int = 0
    """Prompt tokens looked up in the prefix cache."""
    prefix_hits: int = 0
    drafts: int = 0
    """How many times a request's draft tokens were verified."""
    draft_tokens: int = 0
    accepted_tokens: int = 0
    generated_tokens: int = 0
    """Output tokens, including one for each beam in each round of a beam search."""
    used_states: int = 0
    """The slots of recurrent state that requests hold now. Only a hybrid model has any."""
    used_host_states: int = 0
