"""Turns every failure into OpenAI's error object."""

from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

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

    def body(self) -> dict[str, Any]:
        message = str(self).encode(errors="backslashreplace").decode()  # it may quote half a surrogate pair
        return {"error": {"message": message, "type": self.kind, "param": self.param, "code": self.status}}

    def response(self) -> Response:
        return JsonResponse(self.body(), self.status, HEADERS.get(self.status))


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


async def error_response(_: object, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JsonResponse(ApiError(error.status_code, error.detail).body(), error.status_code, error.headers)
    return to_api_error(error).response()
