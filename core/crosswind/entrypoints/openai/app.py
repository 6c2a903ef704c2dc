"""The routes."""

from typing import Any

import msgspec
import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from crosswind import __version__
from crosswind.entrypoints.openai.errors import ApiError, JsonResponse, error_response
from crosswind.entrypoints.openai.middleware import ServerMiddleware
from crosswind.entrypoints.openai.protocol import (
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    LoadAdapterRequest,
    TokenizeRequest,
    UnloadAdapterRequest,
)
from crosswind.entrypoints.openai.routes import CHAT, COMPLETIONS, EMBEDDINGS
from crosswind.entrypoints.openai.service import Service
from crosswind.errors import InputError

EXAMPLES: dict[type[Body], dict[str, Any]] = {
    ChatRequest: {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 16},
    CompletionRequest: {"prompt": "The capital of France is", "max_tokens": 16},
    TokenizeRequest: {"prompt": "The capital of France is"},
    DetokenizeRequest: {"tokens": [100, 101]},
    EmbeddingRequest: {"input": ["The capital of France is Paris."]},
    LoadAdapterRequest: {"lora_name": "sql", "lora_path": "/adapters/sql"},
    UnloadAdapterRequest: {"lora_name": "sql"},
}


def build_app(service: Service) -> FastAPI:
    settings = service.settings
    app = FastAPI(
        title="Crosswind",
        version=__version__,
        root_path=settings.root_path.rstrip("/"),
        openapi_url=None if settings.disable_fastapi_docs else "/openapi.json",
        swagger_ui_oauth2_redirect_url=None,
        telemetry={"auto_configure": False},  # older versions of FastAPI have none, and ignore this
        exception_handlers=dict.fromkeys((ApiError, InputError, HTTPException, Exception), error_response),
    )
    _add_routes(app, service)
    if settings.allow_runtime_lora_updating:
        _add_adapter_routes(app, service)
    app.add_middleware(ServerMiddleware, service=service)
    app.add_middleware(  # outermost, since a browser's preflight request carries no key
        CORSMiddleware,
        allow_origins=settings.allowed_origins,
        allow_methods=settings.allowed_methods,
        allow_headers=settings.allowed_headers,
        allow_credentials=settings.allow_credentials,
    )
    components = app.openapi().setdefault("components", {})  # FastAPI keeps the document that it has made
    components["schemas"] = msgspec.json.schema_components(EXAMPLES, ref_template="#/components/schemas/{name}")[1]
    if settings.api_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        app.openapi()["security"] = [{"key": []}, {}]
    return app


def _add_routes(app: FastAPI, service: Service) -> None:
    reader = service.reader

    @app.post("/v1/chat/completions", openapi_extra=_takes(ChatRequest))
    async def chat_completions(request: Request) -> Response:
        """Reply to a conversation."""
        return await service.answer(request, CHAT)

    @app.post("/v1/completions", openapi_extra=_takes(CompletionRequest))
    async def completions(request: Request) -> Response:
        """Continue one prompt or several."""
        return await service.answer(request, COMPLETIONS)

    @app.post("/v1/embeddings", openapi_extra=_takes(EmbeddingRequest))
    async def embeddings(request: Request) -> Response:
        """A vector for one input or several, from an embedding model."""
        return await service.answer(request, EMBEDDINGS)

    @app.post("/tokenize", openapi_extra=_takes(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        """The token ids of a prompt or a conversation."""
        return JsonResponse(await service.read(request, TokenizeRequest, reader.tokenize))

    @app.post("/detokenize", openapi_extra=_takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        """The text of token ids, with special tokens kept."""
        return JsonResponse(await service.read(request, DetokenizeRequest, reader.detokenize))

    @app.get("/v1/models")
    async def models() -> Response:
        """The names under which the model and its adapters are served."""
        cards = reader.models.cards(service.client.config.model, service.client.info.max_model_len)
        return JsonResponse({"object": "list", "data": cards})

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        """200 while requests are taken. 503 once the engine has ended, or the server is shutting down."""
        return Response()

    @app.get("/version")
    async def version() -> Response:
        return JsonResponse({"version": __version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        """For Prometheus."""
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")


def _add_adapter_routes(app: FastAPI, service: Service) -> None:
    models = service.reader.models

    @app.post("/v1/load_lora_adapter", openapi_extra=_takes(LoadAdapterRequest), response_class=PlainTextResponse)
    async def load_lora_adapter(request: Request) -> str:
        """Check an adapter, and serve it under a name."""
        return await service.read(request, LoadAdapterRequest, models.load)

    @app.post("/v1/unload_lora_adapter", openapi_extra=_takes(UnloadAdapterRequest), response_class=PlainTextResponse)
    async def unload_lora_adapter(request: Request) -> str:
        """Serve an adapter no longer."""
        return await service.read(request, UnloadAdapterRequest, models.unload)


def _takes(kind: type[Body]) -> dict[str, Any]:
    """FastAPI only routes and documents. msgspec reads the bodies, many times as fast as it would."""
    content = {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}, "example": EXAMPLES[kind]}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}
