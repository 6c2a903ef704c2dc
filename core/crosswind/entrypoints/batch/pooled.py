"""Ordinary files with a model that does not generate: a row gets an embedding, a label, or a score."""

from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from functools import lru_cache
from typing import Any

import numpy as np

from crosswind.entrypoints.batch.columns import ColumnHandler, RowRequest
from crosswind.entrypoints.batch.handler import ProcessRows
from crosswind.entrypoints.batch.rows import Cells, batched
from crosswind.errors import InputError, without_traceback
from crosswind.llm.in_order import PromptGroup
from crosswind.llm.offline import PROMPTS_PER_READ, InternalLLM
from crosswind.log import logger
from crosswind.models.classifier import Classifier
from crosswind.pooling_params import PoolingParams
from crosswind.text.chat import render_chat
from crosswind.text.scorer import ScoreOptions, Scorer, read_scores


class EmbeddingHandler(ColumnHandler):
    added: tuple[str, ...] = ("embedding", "prompt_tokens", "error")

    def _log_columns(self, columns: Collection[str]) -> None:
        logger.info("This model does not generate. Each row gets the column %r.", self._output_columns[self.added[0]])

    def _params(self, fields: dict[str, Any], max_model_len: int) -> Any:
        return PoolingParams(truncate_prompt_tokens=fields.get("truncate_prompt_tokens"))

    def _run(self, llm: InternalLLM, requests: Iterator[RowRequest]) -> Generator[Any, None, None]:
        return llm.run_in_order(_read(llm, batch) for batch in batched(requests, PROMPTS_PER_READ))

    def _cells(self, output: Any) -> Cells:
        return {"embedding": output.outputs.embedding, "prompt_tokens": len(output.prompt_token_ids)}


class ClassificationHandler(EmbeddingHandler):
    """A reward model's reward is its only logit."""

    added = ("label", "probs", "logits", "prompt_tokens", "error")

    def __init__(self, classifier: Classifier, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._classifier = classifier

    def _params(self, fields: dict[str, Any], max_model_len: int) -> Any:
        truncate = fields.get("truncate_prompt_tokens")
        return PoolingParams(task="classify", use_activation=False, truncate_prompt_tokens=truncate)

    def _run(self, llm: InternalLLM, requests: Iterator[RowRequest]) -> Generator[Any, None, None]:
        return super()._run(llm, ((self._render(llm, prompt), params, adapter) for prompt, params, adapter in requests))

    def _render(self, llm: InternalLLM, prompt: Any) -> Any:
        if not isinstance(prompt, list):
            return prompt
        try:
            template = self.defaults.chat_template
            return render_chat(llm.tokenizer, prompt, chat_template=template, add_generation_prompt=False)
        except InputError as error:
            return without_traceback(error)

    def _cells(self, output: Any) -> Cells:
        logits = np.array(output.outputs.embedding)
        return {
            "label": self._classifier.labels[logits.argmax()],
            "probs": self._classifier.activate(logits).tolist(),
            "logits": logits.tolist(),
            "prompt_tokens": len(output.prompt_token_ids),
        }


class ScoreHandler(EmbeddingHandler):
    added = ("score", "prompt_tokens", "error")

    def bind(self, llm: InternalLLM) -> ProcessRows:
        self._scorer(llm, None)  # it raises if the model or the template can score no row
        return super().bind(llm)

    def _scorer(self, llm: InternalLLM, truncate: int | None) -> Scorer:
        options = ScoreOptions(
            PoolingParams(truncate_prompt_tokens=truncate), chat_template=self.defaults.chat_template
        )
        return Scorer(llm.tokenizer, llm.info, options)

    def _run(self, llm: InternalLLM, requests: Iterator[RowRequest]) -> Generator[Any, None, None]:
        scorer_for = lru_cache(lambda truncate: self._scorer(llm, truncate))
        per_row = 1 if llm.info.classifier else 2  # an embedding model takes the two texts separately

        def split(pair: Any, params: Any, adapter: Any) -> list[RowRequest]:
            if not isinstance(pair, InputError):
                try:
                    scorer = scorer_for(params.truncate_prompt_tokens)
                    return [(prompt, scorer.params, adapter) for prompt in scorer.prompts(pair[:1], pair[1:])]
                except InputError as error:
                    pair = without_traceback(error)
            return [(pair, None, None)] * per_row

        with closing(super()._run(llm, (each for request in requests for each in split(*request)))) as results:
            for outputs in batched(results, per_row):
                errors = [output for output in outputs if isinstance(output, Exception)]
                yield errors[0] if errors else next(read_scores(outputs, per_row - 1))

    def _cells(self, output: Any) -> Cells:
        return {"score": output.outputs.score, "prompt_tokens": len(output.prompt_token_ids)}


def _read(llm: InternalLLM, requests: Collection[RowRequest]) -> PromptGroup:
    prompts, params, adapters = zip(*requests, strict=True)
    return llm.input_processor.read(prompts, params, None, adapters)
