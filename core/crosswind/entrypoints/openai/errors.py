"""Every failure, as OpenAI's error object."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from crosswind.errors import DeadEnd, EngineError, InputError

CLIENT_LEFT = 499  # as nginx has it; only the metrics see it
KINDS = {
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
        self.kind = kind or KINDS.get(status, "Error")

    def body(self) -> dict[str, Any]:
        message = str(self).encode(errors="backslashreplace").decode()  # it may quote half a surrogate pair
        return {"error": {"message": message, "type": self.kind, "param": self.param, "code": self.status}}

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        return JsonResponse(self.body(), self.status, headers or HEADERS.get(self.status))


def to_api_error(error: EngineError | InputError) -> ApiError:
    """A mistake, and constraints that leave no token, are the client's fault. Anything else is the model's."""
    if isinstance(error, InputError):
        return ApiError(400, str(error), error.param)
    return ApiError(400 if isinstance(error, DeadEnd) else 500, str(error))


async def error_response(_: object, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case InputError():
            return to_api_error(error).response()
        case HTTPException():
            return ApiError(error.status_code, error.detail).response(error.headers)
    return ApiError(500, "The server has a fault. Its log says more.").response()
