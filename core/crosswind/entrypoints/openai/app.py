"""The FastAPI application. FastAPI only routes and documents: msgspec parses the bodies, many times faster."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec
import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from crosswind import __version__
from crosswind.entrypoints.openai import pooling_protocol, protocol
from crosswind.entrypoints.openai.agents.messages_request import MessagesRequest
from crosswind.entrypoints.openai.agents.responses_request import ResponsesRequest
from crosswind.entrypoints.openai.agents.routes import AGENT_ROUTES, count_tokens
from crosswind.entrypoints.openai.errors import MESSAGES_PATH, ApiError, JsonResponse, error_response
from crosswind.entrypoints.openai.json_parts import json_parts
from crosswind.entrypoints.openai.middleware import ServerMiddleware
from crosswind.entrypoints.openai.routes import ROUTES, Route
from crosswind.entrypoints.openai.service import Service
from crosswind.entrypoints.openai.transport import json_response
from crosswind.errors import InputError

HANDLED_ERRORS = (ApiError, InputError, HTTPException, ClientDisconnect, Exception)
EXAMPLES: dict[type[protocol.RequestBody], dict[str, Any]] = {
    protocol.ChatRequest: {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 16},
    ResponsesRequest: {"input": "Say hello.", "max_output_tokens": 16},
    MessagesRequest: {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 16},
    protocol.CompletionRequest: {"prompt": "The capital of France is", "max_tokens": 16},
    protocol.TokenizeRequest: {"prompt": "The capital of France is"},
    protocol.DetokenizeRequest: {"tokens": [100, 101]},
    protocol.EmbeddingRequest: {"input": ["The capital of France is Paris."]},
    protocol.LoadAdapterRequest: {"lora_name": "sql", "lora_path": "/adapters/sql"},
    protocol.UnloadAdapterRequest: {"lora_name": "sql"},
    **pooling_protocol.EXAMPLES,
}


def build_app(service: Service, middleware: Sequence[Middleware] = ()) -> FastAPI:
    settings = service.settings
    app = FastAPI(
        title="Crosswind",
        version=__version__,
        root_path=settings.root_path.rstrip("/"),
        openapi_url=None if settings.disable_fastapi_docs else "/openapi.json",
        swagger_ui_oauth2_redirect_url=None,
        telemetry={"auto_configure": False},  # older versions of FastAPI have no telemetry, and ignore this
        exception_handlers=dict.fromkeys(HANDLED_ERRORS, error_response),
    )
    _add_post_routes(app, service)
    _add_get_routes(app, service)
    app.add_middleware(ServerMiddleware, service=service)
    app.add_middleware(  # around the key's check, since a browser's preflight request carries no key
        CORSMiddleware,
        allow_origins=settings.allowed_origins,
        allow_methods=settings.allowed_methods,
        allow_headers=settings.allowed_headers,
        allow_credentials=settings.allow_credentials,
    )
    app.user_middleware[:0] = reversed(middleware)  # as in vLLM, the last one is the first to see a request
    components = app.openapi().setdefault("components", {})  # FastAPI caches this document, so the changes stay
    components["schemas"] = msgspec.json.schema_components(EXAMPLES, ref_template="#/components/schemas/{name}")[1]
    if settings.api_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        app.openapi()["security"] = [{"key": []}, {}]
    try:  # Starlette would make the middleware at the first request, and one that fails would fail every request
        app.middleware_stack = app.build_middleware_stack()
    except Exception as error:
        raise ValueError(f"A class of --middleware could not be made ({type(error).__name__}: {error}).") from error
    return app


def _add_post_routes(app: FastAPI, service: Service) -> None:
    def add(path: str, body_type: type[Any], handler: Any, response_class: type[Response] = JsonResponse) -> None:
        """`handler` is a `Route`, or a function from the parsed body to the response's content."""

        async def endpoint(request: Request) -> Response:
            if isinstance(handler, Route):
                return await service.run_model(request, handler)
            content = await service.pools.run(request, body_type, handler)
            return response_class(content) if isinstance(content, str) else await json_response(json_parts(content))

        content = {"schema": {"$ref": f"#/components/schemas/{body_type.__name__}"}, "example": EXAMPLES[body_type]}
        docs = {"requestBody": {"required": True, "content": {"application/json": content}}}
        name = path.removeprefix("/v1")[1:].replace("/", "_")
        options: dict[str, Any] = {"name": name, "description": body_type.__doc__, "response_class": response_class}
        app.post(path, openapi_extra=docs, **options)(endpoint)

    for path, route in (ROUTES | AGENT_ROUTES).items():
        add(path, route.body_type, route)
    preprocessor = service.preprocessor
    add(f"{MESSAGES_PATH}/count_tokens", MessagesRequest, partial(count_tokens, preprocessor))
    add("/tokenize", protocol.TokenizeRequest, preprocessor.tokenize)
    add("/detokenize", protocol.DetokenizeRequest, preprocessor.detokenize)
    if service.settings.allow_runtime_lora_updating:
        add("/v1/load_lora_adapter", protocol.LoadAdapterRequest, preprocessor.models.load, PlainTextResponse)
        add("/v1/unload_lora_adapter", protocol.UnloadAdapterRequest, preprocessor.models.unload, PlainTextResponse)


def _add_get_routes(app: FastAPI, service: Service) -> None:
    @app.get("/v1/models")
    async def models() -> Response:
        """The names under which the model and its adapters are served."""
        cards = service.preprocessor.models.cards(service.client.config.model, service.client.info.max_model_len)
        return JsonResponse({"object": "list", "data": cards})

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        """200 while the server accepts requests. 503 while no engine is up, or the server is shutting down."""
        return Response()

    @app.get("/ping")
    @app.post("/ping")
    async def ping() -> Response:
        """The same as /health, under the name that SageMaker asks for."""
        return Response()

    @app.get("/load")
    async def load() -> Response:
        """How many requests to the model are open."""
        return JsonResponse({"server_load": service.load})

    @app.get("/version")
    async def version() -> Response:
        return JsonResponse({"version": __version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        """Metrics for Prometheus."""
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")
