"""Small tokenizers of both kinds, and the text layer with no model behind it."""

import functools
import json
from pathlib import Path

import tokenizers
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from crosswind import LLM, SamplingParams
from crosswind.backend import Feature
from crosswind.config import EngineConfig
from crosswind.engine.messages import EngineInfo
from crosswind.text.input_processor import InputProcessor
from crosswind.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOLLM2

UNK, BOS, EOS = 0, 1, 2
SPECIAL = ["<unk>", "<s>", "</s>"]
KINDS = ("byte-level", "sentencepiece")
CORPUS = ["a a a the quick brown fox jumps over the lazy dog, and the dog sleeps. 1 2 3 Hi there"] * 4
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role + ': ' + m.content }}"
    "{% for call in m.tool_calls %}({{ call.function.arguments.city }}){% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ opener | default('assistant:') }}{% endif %}"
)


def small_tokenizer(kind, **settings):
    """Both add BOS, and spell what they have no word for in bytes. One is laid out like Llama 3's, one like 2's."""
    if kind == "byte-level":
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    else:
        backend = tokenizers.Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.decoder = decoders.Sequence(steps)
        trainer = trainers.BpeTrainer(special_tokens=SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)])
    trainer.show_progress = False
    backend.train_from_iterator(CORPUS, trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    described = json.loads(backend.to_str())
    del described["added_tokens"][len(SPECIAL) :]  # the bytes stay in the vocabulary, as ordinary tokens
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(described)),
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        **{"chat_template": TEMPLATE} | settings,
    )


@functools.cache
def tokenizer(kind="byte-level"):
    return Tokenizer(small_tokenizer(kind))


def input_processor(tokenizer=None, generation_config=None, scores_prompts=True, features=tuple(Feature), **options):
    """For a model with 1,000 token ids and a context of 200."""
    info = EngineInfo(
        device="test",
        dtype="float32",
        vocab_size=1000,
        max_model_len=200,
        block_size=16,
        num_blocks=64,
        num_host_blocks=0,
        prefix_caching=True,
        scores_prompts=scores_prompts,
        generation_config={"eos_token_id": [EOS]} | (generation_config or {}),
        features=frozenset(features),
    )
    return InputProcessor(EngineConfig("test", **options), info, tokenizer)


def greedy(**fields):
    return SamplingParams(temperature=0, **fields)


def cpu_llm(model, **options):
    return LLM(model, **{"device": "cpu", "dtype": "float32", "num_gpu_blocks_override": 128} | options)


def smollm2_copy(folder, **edits):
    """A folder of links to the real model. `config={...}` sets those keys in a copy of config.json, and so on."""
    for name in ("config", "generation_config", "tokenizer", "tokenizer_config"):
        content = json.loads(Path(hf_hub_download(SMOLLM2, f"{name}.json")).read_bytes())
        (folder / f"{name}.json").write_text(json.dumps(content | edits.get(name, {})))
    (folder / "model.safetensors").symlink_to(hf_hub_download(SMOLLM2, "model.safetensors"))
    return folder
