"""Turns every failure into the error object of the route's protocol."""

from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Scope

from crosswind.errors import EngineError, InputError, NoAllowedTokenError

CLIENT_LEFT = 499  # nginx's status for a client that disconnected; it appears only in the metrics
ERROR_TYPES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    404: "NotFoundError",
    405: "MethodNotAllowedError",
    413: "RequestTooLargeError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# Codex retries a failed stream unless it knows the code to be final, as it does "invalid_prompt".
RESPONSES_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded", 500: "server_error", 503: "server_error"}
RESPONSES_PATH, MESSAGES_PATH = "/v1/responses", "/v1/messages"
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return content if isinstance(content, bytes) else msgspec.json.encode(content)


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, kind: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.kind = kind or ERROR_TYPES.get(status, "Error")

    @property
    def message(self) -> str:
        return str(self).encode(errors="backslashreplace").decode()  # it may quote half a surrogate pair

    @property
    def is_full_context(self) -> bool:
        return "maximum context length" in str(self)  # the words of `context_exceeded`, which clients look for too

    def body(self) -> dict[str, Any]:
        return {"error": {"message": self.message, "type": self.kind, "param": self.param, "code": self.status}}

    def responses_body(self) -> dict[str, Any]:
        """Clients of the Responses API need the code to be a string."""
        code = "context_length_exceeded" if self.is_full_context else RESPONSES_ERROR_CODES.get(self.status)
        return {"error": self.body()["error"] | {"code": code}}

    def messages_body(self) -> dict[str, Any]:
        kind = ANTHROPIC_ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str) -> Response:
        body = self.body
        if path.startswith(RESPONSES_PATH):
            body = self.responses_body
        elif path.startswith(MESSAGES_PATH):
            body = self.messages_body
        return JsonResponse(body(), self.status, HEADERS.get(self.status))


def to_api_error(error: Exception) -> ApiError:
    """Bad input, and constraints that allow no token, are the client's fault (400). Anything else is a 500."""
    match error:
        case ApiError():
            return error
        case ClientDisconnect():
            return ApiError(CLIENT_LEFT, "The client has disconnected.")
        case InputError():
            return ApiError(400, str(error), error.param)
        case EngineError():
            return ApiError(400 if isinstance(error, NoAllowedTokenError) else 500, str(error))
    return ApiError(500, "Internal server error. The server's log has the details.")


def route_path(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", ""))


async def error_response(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return to_api_error(error).response(route_path(request.scope))
    response = ApiError(error.status_code, error.detail).response(route_path(request.scope))
    response.headers.update(error.headers or {})
    return response
