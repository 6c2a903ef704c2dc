"""The engine's options. One dataclass gives `LLM`'s arguments, the command-line flags and the reference page."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal

from crosswind.checks import whole_number
from crosswind.options import check_options, option
from crosswind.sampling_params import MODEL_DEFAULTS, model_default
from crosswind.vllm_options import (
    IGNORED_OPTIONS,
    MTP,
    NGRAM,
    PIXELS_VARIABLE,
    UNSUPPORTED_OPTIONS,
    check_vllm_environment,
    environment_options,
    speculation_options,
    split_options,
)

MAX_IMAGES = 256
"""In a prompt, unless `limit_mm_per_prompt` says otherwise."""
SERVER_IMAGE_MEMORY = 256
"""The server's `max_image_memory`, in MiB."""
DEFAULT_DRAFT_TOKENS = 4


@dataclass(frozen=True)
class EngineConfig:
    """What the user asked for. Where a field is None, the model and the backend decide."""

    model: str = option(MISSING, "A Hugging Face model name, or a local folder.")
    tokenizer: str | None = option(None, "A tokenizer's name or folder, if not the model's own.")
    tokenizer_mode: Literal["auto", "hf", "slow"] = option("auto", "'slow' asks transformers for a Python tokenizer.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: token ids go in and come out.")
    trust_remote_code: bool = option(False, "Let a tokenizer, or a model with no native family, run its own code.")
    revision: str | None = option(None, "The model's branch, tag or commit.")
    tokenizer_revision: str | None = option(None, "The tokenizer's branch, tag or commit, if not `revision`.")
    code_revision: str | None = option(None, "The branch, tag or commit of trusted remote code.")
    download_dir: str | None = option(None, "Where downloads go, if not the Hugging Face cache.")
    load_format: Literal["auto", "safetensors", "pt", "dummy"] = option(
        "auto", "The weight files to read. 'auto' prefers safetensors; 'dummy' makes random weights."
    )
    dtype: Literal["auto", "float16", "bfloat16", "float32", "half", "float"] = option(
        "auto",
        "'auto' is the checkpoint's dtype. An accelerator uses float16 for float32, or for bfloat16 if it lacks that.",
    )
    quantization: str | None = option(
        None, "The weights' format, such as awq or gptq. Unset: the checkpoint's. fp8 also quantizes while loading."
    )
    hf_overrides: Mapping[str, Any] | None = option(None, "Entries that replace those of the model's config.json.")
    rope_scaling: Mapping[str, Any] | None = option(None, "Replaces the model's RoPE scaling.")
    rope_theta: float | None = option(None, "Replaces the base of the model's RoPE.", at_least=1)
    model_impl: Literal["auto", "native", "vllm", "transformers"] = option(
        "auto", "'auto' falls back to transformers if no native family fits. 'vllm' means 'native'."
    )
    runner: Literal["auto", "generate", "pooling"] = option(
        "auto", "'pooling' embeds or classifies. 'auto' chooses it for encoders, classifiers and embedding models."
    )
    convert: Literal["auto", "none", "embed", "classify"] = option(
        "auto", "Like runner='pooling', but allows only this task."
    )
    task: Literal["auto", "generate", "embed", "embedding", "classify", "score", "reward"] = option(
        "auto", "An older spelling of `runner` and `convert`."
    )
    device: str = option("auto", "A backend's name, such as cuda, npu or cpu. 'auto' prefers an accelerator.")
    tensor_parallel_size: int = option(1, "The number of devices that share each layer.", at_least=1)
    distributed_executor_backend: Literal["mp", "ray", "uni", "external_launcher"] = option(
        "mp", "What runs those devices' workers: local processes, Ray actors, or torchrun. 'uni' allows one device."
    )
    distributed_collectives: Literal["auto", "gloo"] = option(
        "auto", "'gloo' communicates through host memory. It is slow, but workers may then share a device."
    )
    seed: int | None = option(0, "Seeds the requests that have no seed of their own. None picks a random seed.")
    generation_config: Literal["auto", "vllm"] = option(
        "auto", "'vllm' takes no sampling defaults from the model's generation_config.json. Its EOS ids still count."
    )
    override_generation_config: Mapping[str, Any] | None = option(
        None, "Sampling defaults that replace the model's, under the names of generation_config.json."
    )
    gpu_memory_utilization: float = option(0.9, "The share of an accelerator's memory that this engine may fill.")
    kv_cache_memory_bytes: int | None = option(
        None, "The KV cache's size. Unset: what fits, or 4 GiB on a CPU.", at_least=1
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = option(
        "auto", "'auto' is the model's dtype. 'fp8' and 'fp8_e4m3' both store one byte for each value."
    )
    num_gpu_blocks_override: int | None = option(None, "The KV cache's size in blocks.", at_least=1)
    block_size: int | None = option(None, "Tokens in a block of the KV cache.", at_least=1)
    swap_space: float = option(4.0, "GiB of host memory for preempted requests, when swapping.", at_least=0)
    enforce_eager: bool = option(False, "Capture no device graphs.")
    max_seq_len_to_capture: int | None = option(None, "Steps with a longer context run without graphs.", at_least=1)
    max_model_len: int | None = option(
        None,
        "The most tokens in prompt plus output. Unset: the model's limit up to 2**20, or what the cache holds.",
        at_least=2,
    )
    max_num_seqs: int | None = option(None, "The most requests that run at once.", at_least=1)
    max_num_batched_tokens: int | None = option(None, "The most tokens computed in one step.", at_least=1)
    enable_prefix_caching: bool | None = option(None, "Reuse the KV cache of a prefix seen before. On if unset.")
    enable_chunked_prefill: bool | None = option(None, "Spread a long prompt over several steps. On if unset.")
    async_scheduling: bool | None = option(None, "Plan a step while the last one runs. On for accelerators if unset.")
    preemption_mode: Literal["recompute", "swap"] = option(
        "recompute", "Whether a preempted request's KV cache is computed again, or swapped to host memory."
    )
    scheduling_policy: Literal["fcfs", "priority"] = option(
        "fcfs", "Serve by arrival, or by each request's priority (lower is more urgent) and then arrival."
    )
    max_logprobs: int = option(20, "The most logprobs that a request may ask for at each token.", at_least=0)
    logprobs_mode: str = option(
        "raw_logprobs", "'processed_logprobs' reports logprobs after penalties, masks, temperature and filters."
    )
    enable_sleep_mode: bool = option(False, "Refuse to start if the backend cannot sleep. `sleep` works without it.")
    enable_lora: bool = option(False, "Let requests name LoRA adapters.")
    max_loras: int = option(4, "The most adapters in one step.", at_least=1)
    max_lora_rank: int = option(0, "The largest rank of an adapter. 0 takes it from the adapters.", at_least=0)
    max_cpu_loras: int | None = option(None, "The most adapters kept in host memory. Unset: max_loras.", at_least=1)
    enable_prompt_adapter: bool = option(False, "Let requests name PEFT's prompt-tuning adapters.")
    enable_prompt_embeds: bool = option(False, "Refuse to start unless the model can take `prompt_embeds`.")
    language_model_only: bool = option(False, "Leave a model's vision tower unloaded, and refuse images.")
    limit_mm_per_prompt: Mapping[str, Any] | None = option(
        None, f'The most images in a prompt, as in {{"image": 4}}. Unset: {MAX_IMAGES}. With 0, no tower is loaded.'
    )
    max_image_memory: int | None = option(
        None,
        "Refuse a prompt whose images need more MiB of host memory. "
        f"Unset: {SERVER_IMAGE_MEMORY} in the server, and 0 elsewhere. 0 means no limit.",
        at_least=0,
    )
    max_image_pixels: int | None = option(
        None,
        f"Refuse larger images. Unset: ${PIXELS_VARIABLE}, or else 0, which leaves only the fixed limit of 64 million.",
        at_least=0,
    )
    mm_processor_kwargs: Mapping[str, Any] | None = option(
        None, 'Arguments of the image processor, such as {"max_pixels": 1000000}.'
    )
    allowed_media_domains: Sequence[str] | None = option(
        None, "The hosts from which an image's http(s) URL is fetched. '*' allows any. Unset: none."
    )
    allowed_local_media_path: str | None = option(None, "The folder under which an image's file: URL is read.")
    speculative_model: str | None = option(
        None, "A draft model or an EAGLE-3 head; '[mtp]' for the model's own head; or '[ngram]' to draft by lookup."
    )
    num_speculative_tokens: int | None = option(None, "The most tokens drafted for a request at a time.", at_least=1)
    ngram_prompt_lookup_max: int | None = option(None, "The longest n-gram that is looked up.", at_least=1)
    ngram_prompt_lookup_min: int | None = option(None, "The shortest n-gram that is looked up.", at_least=1)
    speculative_config: Mapping[str, Any] | None = option(
        None, 'vLLM\'s form of the four options above, as in {"method": "mtp", "num_speculative_tokens": 2}.'
    )
    pipeline_parallel_size: int = option(1, "The number of pipeline stages.", at_least=1)
    enable_expert_parallel: bool = option(False, "Give each tensor-parallel rank whole experts, not a slice of each.")
    cpu_offload_gb: float = option(0.0, "GiB of each device's weights that stay in host memory.", at_least=0)
    backend_options: Mapping[str, Any] = field(default_factory=dict)
    """Options that the core does not know. The backends claim them at start-up, and the rest are refused."""

    def __post_init__(self) -> None:
        check_options(self)
        if self.speculative_config is not None:
            self._expand_speculative_config(self.speculative_config)
        self._check_combinations()
        whole_number("image in limit_mm_per_prompt", self.max_images, 0)
        for name, value in (self.override_generation_config or {}).items():
            if name not in MODEL_DEFAULTS:
                raise ValueError(f"override_generation_config takes {', '.join(MODEL_DEFAULTS)}; not {name!r}.")
            if value is not None:
                model_default(name, value)

    @property
    def runs_in_lockstep(self) -> bool:
        """Whether engines in other processes share the model, and so must schedule the same steps as this one."""
        return self.distributed_executor_backend == "external_launcher" and self.tensor_parallel_size > 1

    @property
    def fp8_kv_cache(self) -> bool:
        return self.kv_cache_dtype != "auto"

    @property
    def max_drafts(self) -> int:
        return self.num_speculative_tokens or DEFAULT_DRAFT_TOKENS

    @property
    def max_images(self) -> int:
        limit = (self.limit_mm_per_prompt or {}).get("image", MAX_IMAGES)
        return limit.get("count", MAX_IMAGES) if isinstance(limit, Mapping) else limit  # vLLM has both forms

    @property
    def takes_images(self) -> bool:
        """Whether the options allow them. The model may still have no vision tower."""
        return not self.language_model_only and self.max_images > 0

    @property
    def world_size(self) -> int:
        """The number of devices that share the model."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def embeds(self) -> bool | None:
        """Whether `runner`, `convert` and `task` ask for pooling. None if they leave it to the model."""
        return None if self.runner == self.task == "auto" and not self.pooling_task else not self._generates

    @property
    def pooling_task(self) -> str | None:
        """Either "embed" or "classify", if `convert` or `task` asks for only that."""
        return POOLING_TASKS.get(self.convert) or POOLING_TASKS.get(self.task)

    @property
    def _generates(self) -> bool:
        return "generate" in (self.runner, self.task)

    def for_draft(self) -> "EngineConfig":
        """The draft model's options: the same, except those that describe the target's checkpoint and features."""
        shared = {name: value for name, value in vars(self).items() if name not in TARGET_OPTIONS}
        shared.update(model=self.speculative_model, runner="generate", language_model_only=True)
        return EngineConfig(**shared)

    def _expand_speculative_config(self, entries: Mapping[str, Any]) -> None:
        for name, value in speculation_options(entries, self.model).items():
            if getattr(self, name) not in (None, value):
                raise ValueError(f"speculative_config contradicts {name}. Give only one of them.")
            object.__setattr__(self, name, value)
        is_eagle3 = entries.get("method") == "eagle3"  # only the checkpoint shows whether that is true
        if is_eagle3 and self.speculative_model in (None, NGRAM, MTP):
            raise ValueError("The method 'eagle3' in speculative_config needs `model`: the head's name or folder.")
        object.__setattr__(self, "speculative_config", {"method": "eagle3"} if is_eagle3 else None)
        check_options(self)

    def _check_combinations(self) -> None:
        if not 0 < (fraction := self.gpu_memory_utilization) <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1, not {fraction}.")
        if self._generates and (self.runner == "pooling" or self.task == "score" or self.pooling_task):
            raise ValueError("runner, task and convert ask both to generate and to embed. Give only one of them.")
        if POOLING_TASKS.get(self.task) not in (None, self.pooling_task):
            raise ValueError("task and convert ask both to embed and to classify. Give only one of them.")
        if self.distributed_executor_backend == "uni" and self.world_size > 1:
            raise ValueError("distributed_executor_backend='uni' runs one device. Choose 'mp' or 'ray'.")
        if self.distributed_executor_backend == "external_launcher" and self.pipeline_parallel_size > 1:
            raise ValueError("external_launcher cannot run a pipeline. Use tensor_parallel_size, or 'mp' or 'ray'.")
        if (mode := self.logprobs_mode) not in ("raw_logprobs", "processed_logprobs"):
            raise ValueError(f"logprobs_mode must be 'raw_logprobs' or 'processed_logprobs', not {mode!r}.")
        if self.max_cpu_loras and self.max_cpu_loras < self.max_loras:
            raise ValueError(f"max_cpu_loras ({self.max_cpu_loras}) must be at least max_loras ({self.max_loras}).")
        if self.num_speculative_tokens and not self.speculative_model:
            raise ValueError(f"num_speculative_tokens needs speculative_model: a draft model, or {NGRAM!r}.")
        shortest, longest = self.ngram_prompt_lookup_min, self.ngram_prompt_lookup_max
        if (shortest or longest) and self.speculative_model != NGRAM:
            raise ValueError(f"ngram_prompt_lookup_min and ngram_prompt_lookup_max need speculative_model={NGRAM!r}.")
        if shortest and longest and shortest > longest:
            raise ValueError(f"ngram_prompt_lookup_min ({shortest}) must not be above the maximum ({longest}).")

    @classmethod
    def from_options(cls, **options: Any) -> "EngineConfig":
        """Read options as a vLLM user writes them."""
        check_vllm_environment()
        known, others = split_options(options, OPTION_NAMES)
        return cls(**environment_options() | known, backend_options=others)


TARGET_OPTIONS = frozenset(
    """
    code_revision convert enable_lora hf_overrides logprobs_mode model_impl ngram_prompt_lookup_max
    ngram_prompt_lookup_min num_speculative_tokens quantization revision rope_scaling rope_theta speculative_model task
    tensor_parallel_size pipeline_parallel_size enable_expert_parallel cpu_offload_gb speculative_config
    """.split()  # noqa: SIM905
)
"""The options that a draft model does not inherit."""

POOLING_TASKS = {"embed": "embed", "embedding": "embed", "classify": "classify", "reward": "classify"}

DTYPE_ALIASES = {"half": "float16", "float": "float32"}

OPTION_NAMES = tuple(option.name for option in fields(EngineConfig) if option.metadata)


def unknown_option(name: str, backend_options: Iterable[str]) -> ValueError:
    known = [*OPTION_NAMES, *backend_options, *IGNORED_OPTIONS, *UNSUPPORTED_OPTIONS]
    guesses = difflib.get_close_matches(name, known, n=1)
    return ValueError(f"There is no option {name!r}." + (f" Did you mean {guesses[0]!r}?" if guesses else ""))
