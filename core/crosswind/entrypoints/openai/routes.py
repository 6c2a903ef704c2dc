"""The requests that give the engine work, whether they come over HTTP or in a batch file."""

from collections.abc import Callable
from typing import Any, NamedTuple

from crosswind.entrypoints.openai.chat_response import ChatResponseBuilder
from crosswind.entrypoints.openai.preprocessor import Preprocessor
from crosswind.entrypoints.openai.protocol import Body, ChatRequest, CompletionRequest, EmbeddingRequest
from crosswind.entrypoints.openai.response_builder import (
    CompletionResponseBuilder,
    EmbeddingResponseBuilder,
    ResponseBuilder,
)
from crosswind.text.input_processor import PreparedPrompt


class Route(NamedTuple):
    body_type: type[Body]
    preprocess: Callable[[Preprocessor, Any], list[PreparedPrompt]]
    response_builder: type[ResponseBuilder]


CHAT = Route(ChatRequest, Preprocessor.chat, ChatResponseBuilder)
COMPLETIONS = Route(CompletionRequest, Preprocessor.completion, CompletionResponseBuilder)
EMBEDDINGS = Route(EmbeddingRequest, Preprocessor.embedding, EmbeddingResponseBuilder)
ROUTES = {"/v1/chat/completions": CHAT, "/v1/completions": COMPLETIONS, "/v1/embeddings": EMBEDDINGS}
