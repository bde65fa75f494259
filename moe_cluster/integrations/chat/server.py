"""Puts transformers' HTTP routes in front of the engine, with a token, a health check and OpenAI's errors."""

import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jinja2
import transformers
import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from transformers.cli.serving.model_manager import ModelLoader, ModelManager
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import GenerationState, Modality, ModelNotServedError, canonical_model_id

from moe_cluster.client import Client
from moe_cluster.errors import CheckpointError, Error, InternalError, ResourceExhaustedError, one_line
from moe_cluster.integrations.chat.engine import ChatEngine, Checkpoint
from moe_cluster.integrations.chat.handlers import Chats, Completions, EngineLink, RefusedField, Responses, openai_error
from moe_cluster.kernels.cpu import openmp
from moe_cluster.transport.credentials import Tls

_ROUTES = {"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models"}
_HEALTH = "/health"
_DRAIN_SECONDS = 30


class ChatServer:
    def __init__(
        self, checkpoint: Checkpoint, experts: Client, probe: Client, cache_tokens: int, tokens: Sequence[str] = ()
    ) -> None:
        """Loads the model. With `tokens`, every request but a health check must bear one of them."""
        self._name = checkpoint.model
        self._loader = _Loader(checkpoint)
        config, processor = self._loader.load_config("")[0], self._loader.load_processor("")
        takes_images = ModelLoader.get_model_modality(config, processor) != Modality.LLM
        self.engine = ChatEngine(checkpoint, experts, probe, cache_tokens, takes_images)
        state = GenerationState(continuous_batching=not takes_images)
        connection = self.engine.requests, self.engine.results, 0
        self._link = EngineLink(self._name, self._loader, state, connection=connection)
        self.engine.tokenizer = getattr(processor, "tokenizer", processor)
        self.engine.on_load = self._follow

        manager = ModelManager(self._loader, state)
        manager.force_model = self._name
        manager.engines[canonical_model_id(self._name)] = self._link
        handlers = (kind(manager, state) for kind in (Chats, Completions, Responses))
        self.app: FastAPI = build_server(manager, *handlers, None, None)
        self.app.router.routes[:] = [route for route in self.app.routes if getattr(route, "path", "") in _ROUTES]
        self.app.get(_HEALTH)(self._health)
        for kind in (*_BAD_REQUEST, HTTPException, RequestValidationError, Error, Exception):
            self.app.add_exception_handler(kind, _error_response)
        if tokens:
            self.app.add_middleware(_Bearer, tokens=tokens)

    def run(self, ip: str, port: int, tls: Tls | None = None) -> None:
        """Until a signal stops it."""
        certificate = {"ssl_certfile": tls.cert, "ssl_keyfile": tls.key} if tls else {}
        config = uvicorn.Config(self.app, ip, port, timeout_graceful_shutdown=_DRAIN_SECONDS, **certificate)  # type: ignore[arg-type]
        self.server = uvicorn.Server(config)
        openmp.dismiss()  # This thread has loaded the model, and another will run it.
        thread = threading.Thread(target=self.engine.run, name="chat-engine", daemon=True)
        thread.start()
        try:
            self.server.run()
        finally:
            self.engine.stop()
            thread.join(_DRAIN_SECONDS)

    def _health(self) -> JSONResponse:
        if trouble := self.engine.trouble():
            return JSONResponse({"status": "unhealthy", "reason": trouble}, 503)
        return JSONResponse({"status": "ok"})

    def _follow(self, checkpoint: Checkpoint) -> Any:
        """New weights may come with another chat template or other defaults."""
        self._loader.checkpoint = checkpoint
        self._link.model_config, self._link.generation_config = self._loader.load_config("")
        self._link.processor = processor = self._loader.load_processor("")
        return getattr(processor, "tokenizer", processor)


class _Loader(ModelLoader):
    """It reads the checkpoint's small files, whatever name requests know the model by."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.checkpoint = checkpoint

    def load_config(self, _: str) -> Any:
        return self._read(super().load_config)

    def load_processor(self, _: str) -> Any:
        return self._read(super().load_processor)

    def _read(self, read: Callable[[str], Any]) -> Any:
        name, revision, _ = self.checkpoint
        try:
            return read(f"{name}@{revision}" if revision else name)
        except (OSError, ValueError) as error:
            version = transformers.__version__
            raise CheckpointError(f"{name}: transformers {version} cannot read it: {one_line(error)}") from error


class _Bearer:
    def __init__(self, app: Any, tokens: Sequence[str]) -> None:
        self._app = app
        self._headers = [f"Bearer {token}".encode() for token in tokens]

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] != _HEALTH:
            given = dict(scope["headers"]).get(b"authorization", b"")
            if not any(secrets.compare_digest(given, header) for header in self._headers):
                error = openai_error("this server needs its token as the API key", 401, code="invalid_api_key")
                app = JSONResponse({"error": error}, 401, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)


# The handlers read a request's fields without checking them, so a malformed one raises any of these.
_BAD_REQUEST = ValueError, TypeError, KeyError, AttributeError, OverflowError, jinja2.TemplateError


async def _error_response(_: Request, error: Exception) -> JSONResponse:
    status, message, field, code = 500, one_line(error), None, None
    if isinstance(error, ResourceExhaustedError):
        status = 429
    elif isinstance(error, Error):
        status = 500 if isinstance(error, InternalError) else 503
    elif isinstance(error, ModelNotServedError):
        status, field, code = 404, "model", "model_not_found"
    elif isinstance(error, HTTPException):
        status, message = error.status_code, str(error.detail)
    elif isinstance(error, RequestValidationError):
        status, message = 400, "the body must be a JSON object, sent as application/json"
    elif isinstance(error, ValueError):
        status, field = 400, error.field if isinstance(error, RefusedField) else None
    elif isinstance(error, _BAD_REQUEST):
        status, message = 400, f"the request is malformed ({type(error).__name__}: {message})"
    return JSONResponse({"error": openai_error(message, status, field, code)}, status)
