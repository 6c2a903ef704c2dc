"""The requests that give the engine work, whether they come over HTTP or in a batch file."""

from collections.abc import Callable
from typing import Any, NamedTuple

from crosswind.entrypoints.openai.answers import Answer, CompletionAnswer, EmbeddingAnswer
from crosswind.entrypoints.openai.chat_answer import ChatAnswer
from crosswind.entrypoints.openai.protocol import Body, ChatRequest, CompletionRequest, EmbeddingRequest
from crosswind.entrypoints.openai.reader import Reader
from crosswind.text.input_processor import PreparedPrompt


class Route(NamedTuple):
    body: type[Body]
    prepared_prompts: Callable[[Reader, Any], list[PreparedPrompt]]
    answer: type[Answer]


CHAT = Route(ChatRequest, Reader.chat, ChatAnswer)
COMPLETIONS = Route(CompletionRequest, Reader.completion, CompletionAnswer)
EMBEDDINGS = Route(EmbeddingRequest, Reader.embedding, EmbeddingAnswer)
ROUTES = {"/v1/chat/completions": CHAT, "/v1/completions": COMPLETIONS, "/v1/embeddings": EMBEDDINGS}
