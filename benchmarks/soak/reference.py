"""The model and its adapters as transformers and PEFT run them, in float32 on the CPU."""

import io
import math
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

import peft
import torch
import transformers
from PIL import Image

from benchmarks.soak.evidence import Check, Choice, Evidence, Fault, Json, Picture, Request

TOLERANCE = 2e-3
RANKS = {"ash": 4, "birch": 8, "cedar": 16, "elm": 6, "fir": 24}


class Reference:
    def __init__(self, name: str, takes_images: bool = False) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.image_processor = takes_images and transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        model_class = transformers.AutoModelForImageTextToText if takes_images else transformers.AutoModelForCausalLM
        base = model_class.from_pretrained(name, dtype=torch.float32)
        listed = base.generation_config.eos_token_id
        self._eos_ids = {self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}
        torch.manual_seed(0)
        settings = {"lora_alpha": 8, "target_modules": "all-linear", "exclude_modules": r".*\.visual\..*"}
        configs = {name: peft.LoraConfig(r=rank, **settings) for name, rank in RANKS.items()}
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
        if request.pictures and self._model.config.image_token_id in choice.token_ids:
            return  # transformers would look for one more image
        token_ids = torch.tensor(choice.prompt_ids + choice.token_ids)
        logits = self.logits(token_ids[:-1], request.adapter, request.pictures)
        gaps = {}
        if reported := [logprob for logprob in choice.logprobs if logprob is not None]:
            true = logits.log_softmax(-1).gather(1, token_ids[1:, None])[-len(reported) :, 0]
            gaps["logprobs"] = (true - torch.tensor(reported)).abs()
        if "greedy" in request.kinds and not request.form and "bad_words" not in body:
            scores = self._adjusted(logits[start - 1 :], token_ids, start, body)
            gaps["greedy tokens"] = scores.max(-1).values - scores.gather(1, token_ids[start:, None])[:, 0]
        for kind, gap in gaps.items():
            evidence.exercised[f"{kind} judged {'with an adapter' if request.adapter else 'on the base'}"] += len(gap)
            evidence.exercised[f"{kind} judged with an image"] += len(gap) * bool(request.pictures)
            worst = float(gap.max())
            evidence.worst_gap = max(evidence.worst_gap, worst)
            if not worst <= TOLERANCE:
                complaint = f"Of {len(gap)} {kind}, number {int(gap.argmax())} is off by {worst:.2g}."
                evidence.add_fault(Fault(Check.REFERENCE, f"{complaint} The tokens are {choice.token_ids}."), request)

    def logits(self, token_ids: torch.Tensor, adapter: str | None, pictures: Sequence[Picture] = ()) -> torch.Tensor:
        inputs = {}
        if pictures:
            inputs = self.image_processor([Image.open(io.BytesIO(each.file)) for each in pictures], return_tensors="pt")
            inputs["mm_token_type_ids"] = (token_ids[None] == self._model.config.image_token_id).long()
        if adapter:
            self._model.set_adapter(adapter)
        with nullcontext() if adapter else self._model.disable_adapter(), torch.no_grad():
            return self._model(token_ids[None], **inputs, use_cache=False).logits[0]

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
