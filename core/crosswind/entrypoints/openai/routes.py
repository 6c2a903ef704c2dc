"""The endpoints that run the model. The server and OpenAI batch files both use them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from crosswind.entrypoints.openai import pooling, pooling_protocol
from crosswind.entrypoints.openai.chat_response import ChatResponseBuilder
from crosswind.entrypoints.openai.preprocessor import Preprocessor
from crosswind.entrypoints.openai.protocol import ChatRequest, CompletionRequest, EmbeddingRequest, ModelRequest
from crosswind.entrypoints.openai.response_builder import CompletionResponseBuilder, ResponseBuilder
from crosswind.text.input_processor import PreparedPrompt


class Route(NamedTuple):
    body_type: type[ModelRequest]
    preprocess: Callable[[Preprocessor, Any], list[PreparedPrompt]]
    response_builder: type[ResponseBuilder]

    def prepare(self, preprocessor: Preprocessor, request_id: str, body: ModelRequest) -> ResponseBuilder:
        preprocessor.models.adapter_for(body)  # an unknown model is a 404, before any other error
        prompts = self.preprocess(preprocessor, body)
        return self.response_builder(body, prompts, request_id, preprocessor.settings, preprocessor.tokenizer)


CHAT = Route(ChatRequest, Preprocessor.chat, ChatResponseBuilder)
COMPLETIONS = Route(CompletionRequest, Preprocessor.completion, CompletionResponseBuilder)
EMBEDDINGS = Route(EmbeddingRequest, pooling.prepare_embeddings, pooling.EmbeddingResponseBuilder)
SCORE = Route(pooling_protocol.ScoreRequest, pooling.prepare_pairs, pooling.ScoreResponseBuilder)
RERANK = Route(pooling_protocol.RerankRequest, pooling.prepare_pairs, pooling.RerankResponseBuilder)
CLASSIFY = Route(pooling_protocol.ClassifyRequest, pooling.prepare_classification, pooling.ClassifyResponseBuilder)
POOLING = Route(pooling_protocol.PoolingRequest, pooling.prepare_pooling, pooling.PoolingResponseBuilder)
ROUTES = {"/v1/chat/completions": CHAT, "/v1/completions": COMPLETIONS, "/v1/embeddings": EMBEDDINGS}
ROUTES |= {"/score": SCORE, "/v1/score": SCORE, "/classify": CLASSIFY, "/pooling": POOLING}
ROUTES |= {"/rerank": RERANK, "/v1/rerank": RERANK, "/v2/rerank": RERANK}
