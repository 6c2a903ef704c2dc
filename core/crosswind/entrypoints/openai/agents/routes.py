"""The routes of the two protocols. Only the server has them, and batch files do not."""

import msgspec
from starlette.responses import Response

from crosswind.entrypoints.openai.agents.messages_builder import MessagesBuilder
from crosswind.entrypoints.openai.agents.messages_request import MessagesRequest
from crosswind.entrypoints.openai.agents.responses_builder import ResponsesBuilder, failed_stream
from crosswind.entrypoints.openai.agents.responses_request import ResponsesRequest
from crosswind.entrypoints.openai.agents.translation import TranslatedRequest
from crosswind.entrypoints.openai.errors import MESSAGES_PATH, RESPONSES_PATH, ApiError, to_api_error
from crosswind.entrypoints.openai.preprocessor import Preprocessor, renaming_fields
from crosswind.entrypoints.openai.protocol import ModelRequest, TokenizeRequest
from crosswind.entrypoints.openai.response_builder import Json, ResponseBuilder
from crosswind.entrypoints.openai.routes import Route
from crosswind.errors import InputError
from crosswind.text.input_processor import PreparedPrompt


class StreamedRefusal(ApiError):
    """A refusal that is sent as a stream, with status 200."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(200, "")
        self._stream = stream

    def response(self, path: str) -> Response:
        return Response(self._stream, media_type="text/event-stream")


class ResponsesRoute(Route):
    def prepare(self, preprocessor: Preprocessor, request_id: str, body: ModelRequest) -> ResponseBuilder:
        """Codex recognises a full context only within a stream, which is where OpenAI reports it."""
        assert isinstance(body, ResponsesRequest)
        try:
            return super().prepare(preprocessor, request_id, body)
        except InputError as refusal:
            error = to_api_error(refusal)
            if not (body.stream and error.is_full_context):
                raise
        model = body.model or preprocessor.settings.served_model_name[0]
        raise StreamedRefusal(failed_stream(body, request_id, model, error))


def preprocess(preprocessor: Preprocessor, body: TranslatedRequest) -> list[PreparedPrompt]:
    with renaming_fields(body.field_names):
        return preprocessor.chat(body.chat)


def count_tokens(preprocessor: Preprocessor, body: MessagesRequest) -> Json:
    """It also counts a conversation that is too long for the context."""
    tokenized = preprocessor.tokenize(msgspec.convert(body.chat, TokenizeRequest, from_attributes=True))
    return {"input_tokens": tokenized["count"]}


AGENT_ROUTES = {
    RESPONSES_PATH: ResponsesRoute(ResponsesRequest, preprocess, ResponsesBuilder),
    MESSAGES_PATH: Route(MessagesRequest, preprocess, MessagesBuilder),
}
