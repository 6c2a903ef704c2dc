"""The model and its adapters as transformers and PEFT run them, in float32 on the CPU."""

import math
from contextlib import nullcontext
from pathlib import Path

import peft
import torch
import transformers

from benchmarks.soak.evidence import Check, Choice, Evidence, Fault, Json, Request
from benchmarks.soak.server import CONTEXT
from benchmarks.synthetic_tokenizer import write_tokenizer

TOLERANCE = 2e-3
WORDS = 1000
RANKS = {"ash": 4, "birch": 8, "cedar": 16, "elm": 6, "fir": 24}


def write_random_model(
    folder: Path,
    words: int = WORDS,
    context: int = CONTEXT,
    width: int = 128,
    layers: int = 2,
    model_class: type = transformers.LlamaForCausalLM,
) -> str:
    """Its weights are large enough for one wrong block of the cache to change what it says."""
    folder.mkdir()
    write_tokenizer(folder, words)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=256,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=1,
        max_position_embeddings=context,
        initializer_range=0.12,
        num_labels=1,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model_class(config).save_pretrained(folder)
    return str(folder)


class Reference:
    def __init__(self, name: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        listed = base.generation_config.eos_token_id
        self._eos_ids = {self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}
        torch.manual_seed(0)
        configs = {name: peft.LoraConfig(r=r, lora_alpha=8, target_modules="all-linear") for name, r in RANKS.items()}
        first = next(iter(configs))
        self._model = peft.get_peft_model(base, configs.pop(first), first)
        for adapter, config in configs.items():
            self._model.add_adapter(adapter, config)
        self._model.eval()
        for parameter_name, parameter in self._model.named_parameters():
            if "lora_B" in parameter_name:  # PEFT starts it at zero
                torch.nn.init.normal_(parameter, std=0.05)

    def write_adapters(self, folder: Path) -> dict[str, Path]:
        self._model.save_pretrained(folder, save_embedding_layers=False)
        return {name: folder / name for name in RANKS}

    def judge(self, request: Request, choice: Choice, evidence: Evidence) -> None:
        """Reported logprobs must be the model's. Greedy tokens must be the best, where no grammar has a say."""
        body, start = request.body, len(choice.prompt_ids)
        assert isinstance(body, dict)
        token_ids = torch.tensor(choice.prompt_ids + choice.token_ids)
        logits = self.logits(token_ids[:-1], request.adapter)
        gaps = {}
        if reported := [logprob for logprob in choice.logprobs if logprob is not None]:
            true = logits.log_softmax(-1).gather(1, token_ids[1:, None])[-len(reported) :, 0]
            gaps["logprobs"] = (true - torch.tensor(reported)).abs()
        if "greedy" in request.kinds and not request.form and "bad_words" not in body:
            scores = self._adjusted(logits[start - 1 :], token_ids, start, body)
            gaps["greedy tokens"] = scores.max(-1).values - scores.gather(1, token_ids[start:, None])[:, 0]
        for kind, gap in gaps.items():
            evidence.exercised[f"{kind} judged {'with an adapter' if request.adapter else 'on the base'}"] += len(gap)
            worst = float(gap.max())
            evidence.worst_gap = max(evidence.worst_gap, worst)
            if not worst <= TOLERANCE:
                complaint = f"Of {len(gap)} {kind}, number {int(gap.argmax())} is off by {worst:.2g}."
                evidence.add_fault(Fault(Check.REFERENCE, f"{complaint} The tokens are {choice.token_ids}."), request)

    def logits(self, token_ids: torch.Tensor, adapter: str | None) -> torch.Tensor:
        if adapter:
            self._model.set_adapter(adapter)
        with nullcontext() if adapter else self._model.disable_adapter(), torch.no_grad():
            return self._model(token_ids[None]).logits[0]

    def _adjusted(self, logits: torch.Tensor, token_ids: torch.Tensor, start: int, body: Json) -> torch.Tensor:
        """What a greedy request takes the greatest of, at each position of its output."""
        scores, size = logits.clone(), logits.shape[1]
        for token, bias in body.get("logit_bias", {}).items():
            scores[:, int(token)] += bias
        repetition = transformers.RepetitionPenaltyLogitsProcessor(float(body.get("repetition_penalty", 1)))
        for step in range(len(scores)):
            scores[step] = repetition(token_ids[None, : start + step], scores[None, step])[0]
            counts = token_ids[start : start + step].bincount(minlength=size)
            scores[step] -= body.get("frequency_penalty", 0) * counts + body.get("presence_penalty", 0) * (counts > 0)
        stops = [*body.get("stop_token_ids", ()), *(() if body.get("ignore_eos") else self._eos_ids)]
        scores[: body.get("min_tokens", 0), stops] = -math.inf
        if allowed := body.get("allowed_token_ids"):
            scores[:, ~torch.isin(torch.arange(size), torch.tensor(allowed))] = -math.inf
        return scores
