"""The five parts of a backend. `crosswind.runtime` has a PyTorch default for each but `Backend` itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from crosswind.backend.adapter import Adapter
from crosswind.backend.batch import Array, Batch, Layout, Sampled, Sampling
from crosswind.backend.family import Family
from crosswind.backend.features import Feature
from crosswind.backend.setup import Setup
from crosswind.backend.step import BlockPairs, Guidance, Step, StepResult


@dataclass(frozen=True)
class Capabilities:
    """What a backend can do on this machine. The scheduler and the options' defaults stay within it."""

    dtypes: tuple[str, ...] = ("float32", "bfloat16", "float16")
    block_sizes: tuple[int, ...] = (16, 8, 32, 64, 128, 256)
    """The first is the default."""
    mixed_batches: bool = True
    """Prompts and running requests may share a step. If not, a step holds either kind alone."""
    paged_prefill: bool = True
    """Several new tokens may follow cached ones. Chunked prefill, the prefix cache and prompt logprobs need it."""
    swap: bool = True
    shared_noise: bool = True
    """Draws use the noise of `crosswind.sampler.noise`, so a seed means the same here as on any other backend."""
    steps_in_flight: int = 1
    """2 if `submit` returns while the device still works. The host then prepares the next step meanwhile."""
    max_num_seqs: int = 256
    """The default for the option of this name."""
    max_num_batched_tokens: int = 2048
    """The default for the option of this name."""
    max_speculating_seqs: int = 32
    """With more sequences than this in a step, verifying drafts costs more than it saves."""
    devices: int | None = None
    """How many devices are visible, or None if any number of ranks may run."""
    features: frozenset[Feature] = frozenset()
    """The PyTorch defaults have `crosswind.runtime.FEATURES`."""
    _: KW_ONLY
    own_family: Family | None = None
    """Given by a backend that reads the folder itself, and so also decides which quantised weights it takes.

    If Crosswind has no family for the model, this one tells it the sizes.
    """


class Unusable(NamedTuple):
    reason: str
    """Why, and the remedy."""
    hardware_present: bool = False
    """The user probably means to use this device, and is warned when `device="auto"` skips it."""


class Future(Protocol):
    def result(self) -> StepResult:
        """Wait for the step. Called at most once, in the order of submission."""


class Deferred(NamedTuple):
    """A `Future` whose `result` is the given function."""

    result: Callable[[], StepResult]


class Attention(ABC, Generic[Array]):
    """Causal attention over the paged cache, for any mix of new and cached tokens."""

    def plan(self, layout: Layout) -> Any:
        """Work out, once a step, what every layer will need. The result is `batch.plan`.

        A cache group's layers share one plan, so it may depend only on their heads and their window.
        """
        return None

    @abstractmethod
    def write(self, key: Array, value: Array, layer_cache: Any, batch: Batch[Array]) -> None:
        """Store keys and values, [T, KV heads, head size], at `batch.slots`."""

    @abstractmethod
    def attend(self, query: Array, layer_cache: Any, batch: Batch[Array]) -> Array:
        """From queries [T, heads, head size] to outputs of the same shape. The new keys are in the cache already."""

    def attend_with_sinks(self, query: Array, sinks: Array, layer_cache: Any, batch: Batch[Array]) -> Array:
        """The same, where each head's softmax also has one score from `sinks`, [heads] float32, with no value."""
        raise _unsupported(self, Feature.ATTENTION_SINKS)

    def choose(
        self,
        query: Array,
        weights: Array,
        key: Array,
        finish_keys: Callable[[Array, Array], Array],
        layer_cache: Any,
        batch: Batch[Array],
    ) -> Any:
        """Store an `Indexer`'s keys, [T, size], and choose by its queries, [T, heads, size], and weights, [T, heads].

        `finish_keys` takes the groups' mean keys and first positions, and applies the norm and RoPE. The result becomes
        `batch.chosen_keys`.
        """
        raise _unsupported(self, Feature.SPARSE_ATTENTION)

    def attend_chosen(self, query: Array, layer_cache: Any, batch: Batch[Array]) -> Array:
        """As `attend`, but only to `batch.chosen_keys`."""
        raise _unsupported(self, Feature.SPARSE_ATTENTION)

    def read(self, layer_cache: Any, blocks: Array) -> tuple[Array, Array]:
        """The keys and the values in these blocks, each [tokens, KV heads, head size], as floats of any width."""
        raise _unsupported(self, Feature.BIDIRECTIONAL_IMAGES)


class CacheEngine(ABC):
    """The KV cache's memory and layout. The core knows blocks only by number."""

    bytes_per_block: int
    """Over all layers. Known before `allocate`."""
    kv_cache: Any
    """What the model runner finds in `batch.kv_cache`."""
    bytes_per_state: int = 0
    """Of one slot of recurrent state, over all layers."""

    @abstractmethod
    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        """Replace any earlier cache. A block may hold anything, NaN included, past the end of its sequence."""

    def allocate_states(self, num_slots: int, num_host_slots: int) -> None:
        """For a model with recurrent state. `allocate` is called afterwards."""
        raise _unsupported(self, Feature.GATED_DELTA)

    @abstractmethod
    def copy(self, pairs: BlockPairs) -> None:
        """Device to device."""

    @abstractmethod
    def swap_out(self, pairs: BlockPairs) -> None:
        """Device to host."""

    @abstractmethod
    def swap_in(self, pairs: BlockPairs) -> None:
        """Host to device."""

    def move_blocks(self, step: Step) -> None:
        """A block that one move frees may be the target of the next, so the order is fixed."""
        for move, pairs in ((self.swap_out, step.swap_out), (self.swap_in, step.swap_in), (self.copy, step.copies)):
            if pairs:
                move(pairs)


class ModelRunner(ABC, Generic[Array]):
    """MindIE's two calls. An executor may fuse them, but each also works alone."""

    weight_bytes: int
    reads_token_types: bool = False
    """Whether, under `Pooling.token_types`, it reads the id `vocab_size + t` as the token `t` of BERT's second type.

    If not, it is never given such an id, and pairs that need one are refused.
    """

    @abstractmethod
    def forward_tensor(self, batch: Batch[Array]) -> Array:
        """Write the batch's keys and values, and return logits [S, vocabulary].

        With `Setup.pooling` it returns float32 embeddings [S, width] instead, and nothing is sampled.
        """

    @abstractmethod
    def sample(self, logits: Array, sampling: Sampling[Array]) -> Sampled[Array]:
        """Take one token from each row, as `crosswind.sampler` defines it. Leaves `logits` as they were."""

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        """See `Executor.load_adapter`."""
        raise ValueError(f"{type(self).__name__} does not support {Feature.LORA.value}.")


class Executor(ABC, Generic[Array]):
    """Owns one device. One thread calls `load`, `cache_budget`, `allocate`, then `submit` many times, then `close`."""

    collectives: ClassVar[str] = "gloo"
    """The `torch.distributed` backend that joins several of these devices."""
    ray_resource: ClassVar[str] = "CPU"
    visible_devices: ClassVar[str | None] = None
    """The environment variable that lists the devices that a process may see."""

    runner: ModelRunner[Array]
    cache: CacheEngine

    @property
    def weight_bytes(self) -> int:
        return self.runner.weight_bytes

    @property
    def bytes_per_block(self) -> int:
        return self.cache.bytes_per_block

    @property
    def bytes_per_state(self) -> int:
        return self.cache.bytes_per_state

    @abstractmethod
    def load(self) -> None:
        """Open the device, and make `runner` and `cache`."""

    def load_tower(self) -> int:
        """After `load`, if `Setup.vision` is given. Returns its weights' bytes. A `ValueError` leaves text only."""
        raise ValueError(f"{type(self).__name__} cannot run a vision tower.")

    def unload_tower(self) -> None:
        """Free its memory, because it leaves too little for the cache. No image follows."""

    @abstractmethod
    def cache_budget(self) -> int:
        """Bytes for the KV cache and any recurrent state, leaving room for the largest step."""

    def allocate_states(self, num_slots: int, num_host_slots: int) -> None:
        """Called before `allocate`, and only for a model with recurrent state."""
        self.cache.allocate_states(num_slots, num_host_slots)

    @abstractmethod
    def allocate(self, num_blocks: int, num_host_blocks: int) -> None:
        """Allocate the cache, and get ready for steps."""

    @abstractmethod
    def submit(self, step: Step) -> Future:
        """Start a step. Steps run in order, and one may be submitted before the last one's result is read."""

    def guide(self, guidance: Guidance) -> None:
        """Sample the guided step that was submitted last, of which `submit` started only the forward pass."""
        raise _unsupported(self, Feature.GUIDANCE)

    def read_drafts(self) -> list[int]:
        """The tokens of the last step's `head_draft_counts`, in its order. Waits for them, but not for the step."""
        raise _unsupported(self, Feature.DRAFT_HEADS)

    def mask_memory(self, rows: int, words: int) -> NDArray[np.int32]:
        """Where the engine builds masks. It writes there again only once it has the guided step's result."""
        return np.empty((rows, words), np.int32)

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        """Load an adapter into a slot, for later steps. A `ValueError` fails only the adapter's requests."""
        self.runner.load_adapter(slot, adapter)

    def sleep(self, drop_weights: bool) -> None:
        """Free the device, with no step in flight. `wake_up` follows, and then the calls that allocate the cache.

        With `drop_weights`, what `update_weight` can replace need not be kept on the host.
        """
        raise _unsupported(self, Feature.SLEEP)

    def wake_up(self) -> None:
        """Bring back all that `sleep` freed, but for the cache. After a failure it may be called again."""
        raise _unsupported(self, Feature.SLEEP)

    def check_weights(self, shapes: Sequence[tuple[str, tuple[int, ...]]]) -> None:
        """Raise a `ValueError` that names the first tensor whose name or shape is wrong."""
        raise _unsupported(self, Feature.WEIGHT_UPDATES)

    def update_weight(self, name: str, tensor: Any) -> None:
        """Copy this rank's share of a checked torch tensor into the model, and wait. No step is in flight."""
        raise _unsupported(self, Feature.WEIGHT_UPDATES)

    def missing_weight(self) -> str | None:
        """The name of a tensor that `sleep` dropped, and that `update_weight` has not replaced."""
        return None

    def check(self) -> None:
        """Wait for the device, and raise if it is lost."""
        self.to_host(self.to_device(np.zeros(1, np.int32)))

    @abstractmethod
    def close(self) -> None:
        """Free all memory and threads. Safe at any point, also after a failed `load`, and more than once."""

    @abstractmethod
    def to_device(self, array: NDArray[Any]) -> Array: ...

    @abstractmethod
    def to_host(self, array: Array) -> NDArray[Any]:
        """Waits for the device. 16-bit floats come back as float32."""

    def make_batch(self, input_ids: Array, layout: Layout) -> Batch[Array]:
        """The argument of `runner.forward_tensor`, on this executor's cache."""
        return Batch.build(input_ids, layout, self.cache.kv_cache, self.to_device)


@dataclass(frozen=True)
class NoOptions:
    pass


class Backend(ABC):
    """A kind of device. Importing its module and probing it must be cheap, so neither may import torch."""

    name: ClassVar[str]
    """What users pass as `device`."""
    contract_version: ClassVar[int]
    """The version of this contract that it was written against, as a literal. It is never given a later feature."""
    accelerator: ClassVar[bool] = True
    """`device="auto"` tries accelerators first, and `dtype="auto"` never gives them float32."""
    automatic: ClassVar[bool] = True
    """Whether `device="auto"` may choose it at all."""
    options: ClassVar[type] = NoOptions
    """A dataclass of `option` fields, which become arguments of `LLM` and command-line flags."""

    @abstractmethod
    def probe(self) -> Unusable | None:
        """Why the device cannot be used here, or None if it seems usable."""

    def capabilities(self, options: Any) -> Capabilities:
        """Called for the chosen backend only. May import and ask the device, and raise `DeviceError`."""
        return Capabilities()

    def capabilities_for(self, options: Any, model_config: Mapping[str, Any]) -> Capabilities | None:
        """For a backend with model code of its own: what replaces `capabilities` for the model of this `config.json`.

        Raises `ValueError` for a model that it cannot run, or would run wrongly.
        """
        return None

    def device_details(self, options: Any) -> Mapping[str, str]:
        """For `crosswind check --report`: the chip, and versions that are not those of Python packages."""
        return {}

    @abstractmethod
    def executor(self, setup: Setup) -> Executor[Any]:
        """An executor that has not yet touched the device. It makes the other three parts."""


def _unsupported(part: object, feature: Feature) -> NotImplementedError:
    return NotImplementedError(f"{type(part).__name__} does not support {feature.value}.")
