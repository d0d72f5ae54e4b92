"""The routes, and the checks that come before a body is parsed."""

import asyncio
import hashlib
import hmac
import time
from importlib import metadata
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specdec.server import openapi
from specdec.server.answers import ChatAnswer, TextAnswer
from specdec.server.bodies import ChatBody, CompletionBody
from specdec.server.errors import ApiError, json_response
from specdec.server.service import Service

BODY_SECONDS = 60
BODY_PAUSE_SECONDS = 20


def create_app(service: Service) -> ASGIApp:
    # No documentation pages: they load their scripts from another site.
    app = FastAPI(title="specdec", version=metadata.version("specdec-hal"), docs_url=None, redoc_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _on_error)
    card = {
        "id": service.options.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "specdec",
        "max_model_len": service.max_model_len,
    }

    @app.post("/v1/chat/completions", openapi_extra=openapi.generating(ChatBody))
    async def chat_completions(request: Request) -> Response:
        return await service.prepare(await _read(request, service), ChatBody, ChatAnswer)

    @app.post("/v1/completions", openapi_extra=openapi.generating(CompletionBody))
    async def completions(request: Request) -> Response:
        return await service.prepare(await _read(request, service), CompletionBody, TextAnswer)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}", responses=openapi.ERRORS)
    async def model(name: str) -> Response:
        service.check_model(name)
        return json_response(card)

    @app.get("/health", responses=openapi.ERRORS)
    async def health() -> Response:
        service.check_health()
        return json_response({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        text = service.metrics.render(await service.stepper.stats())
        return Response(text, media_type="text/plain; version=0.0.4")

    openapi.add_schemas(app, ChatBody, CompletionBody)
    return _Gate(app, service)


class _Gate:
    """Checks the API key and counts responses."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._responses, key = app, service.metrics.responses, service.options.api_key
        self._digest = None if key is None else _digest(key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def counted(message: Message) -> Any:
            if message["type"] == "http.response.start":
                self._responses.labels(message["status"]).inc()
            return send(message)

        app = self._app
        if not self._admits(scope):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            app = ApiError(401, message, code="invalid_api_key").response()
        await app(scope, receive, counted)

    def _admits(self, scope: Scope) -> bool:
        if self._digest is None or scope["path"] == "/health":
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        return hmac.compare_digest(_digest(key.strip()), self._digest) and scheme.lower() == "bearer"


def _digest(key: str) -> bytes:
    """Digests are of one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key.encode()).digest()


async def _read(request: Request, service: Service) -> bytes:
    # A web page can post other types to a local server without the browser asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "The body must be JSON, sent with 'Content-Type: application/json'.")
    most, body = service.options.max_body_bytes, bytearray()
    _check_size(int(request.headers.get("content-length", 0)), most)
    try:
        async with asyncio.timeout(BODY_SECONDS), asyncio.timeout(BODY_PAUSE_SECONDS) as pause:
            async for piece in request.stream():
                body += piece
                _check_size(len(body), most)
                pause.reschedule(asyncio.get_running_loop().time() + BODY_PAUSE_SECONDS)
    except (TimeoutError, ClientDisconnect):
        limits = f"within {BODY_SECONDS} seconds, with no pause of {BODY_PAUSE_SECONDS}"
        raise ApiError(408, f"The body stopped after {len(body)} bytes. All of it must arrive {limits}.") from None
    return bytes(body)


def _check_size(size: int, most: int) -> None:
    if size > most:
        raise ApiError(413, f"The body is over this server's limit of {most} bytes.", code="request_too_large")


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if not isinstance(error, HTTPException):
        return ApiError(500, "The server met an error of its own. Its log has the details.").response()
    message = f"{error.detail}: {request.method} {request.scope['path']}"
    response = ApiError(error.status_code, message, code="unknown_url" if error.status_code == 404 else None).response()
    response.headers.update(error.headers or {})
    return response
