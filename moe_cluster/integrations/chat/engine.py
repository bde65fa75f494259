"""The thread that owns the model. It takes requests, and sends tokens, as transformers' `EngineClient` expects."""

import gc
import logging
import os
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from moe_cluster.calls import Description
from moe_cluster.client import Client
from moe_cluster.errors import (
    ConfigError,
    Error,
    InternalError,
    ResourceExhaustedError,
    UnavailableError,
    WeightsChangedError,
    one_line,
)
from moe_cluster.integrations.chat.batches import ChatBatch, Queue, make_batch
from moe_cluster.integrations.chat.sampling import Chat, Sampler
from moe_cluster.integrations.transformers import check_now, from_pretrained

log = logging.getLogger(__name__)

_IDLE_SECONDS = 1.0  # between two looks at the service
_RELOAD_AGAIN_SECONDS = 30.0  # after a reload has failed
_MOST_CHATS = 1024  # that run or wait
_MOST_RESTARTS = 3  # of one chat


class Checkpoint(NamedTuple):
    model: str
    revision: str | None
    adapter: str | os.PathLike[str] | None


class ChatEngine:
    def __init__(
        self, checkpoint: Checkpoint, experts: Client, probe: Client, cache_tokens: int, takes_images: bool
    ) -> None:
        """Loads the model. Calls on `experts` wait for a service that restarts, and those on `probe` do not."""
        self.requests: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self.results: queue.SimpleQueue[tuple[list[int], list[int], list[tuple[int, Any]]]] = queue.SimpleQueue()
        self.on_load: Callable[[Checkpoint], Any] | None = None  # It returns the checkpoint's tokenizer.
        self.tokenizer: Any = None
        self._given = checkpoint
        self._experts = experts
        self._probe = probe
        self._cache_tokens = cache_tokens
        self._takes_images = takes_images
        self._waiting: list[Chat] = []
        self._running: dict[Chat, Sampler] = {}
        self._restarts: dict[int, int] = {}
        self._is_stopped = False
        self._failure: tuple[object, float, str] | None = None  # of a reload: its version, its time and its cause
        self._model = self._load(checkpoint, strictly=False)
        self._batch: ChatBatch | None = make_batch(self._model, takes_images, cache_tokens)
        self._version = _version(experts.describe())  # of the service, that the model belongs to

    def run(self) -> None:
        while self._receive():
            try:
                if (self._waiting or not self._running) and self._follow_service():
                    self._admit()
                if self._running and self._batch:
                    self._batch.step(self._on_token)
            except Exception as error:
                self._recover(error)

    def stop(self) -> None:
        self._is_stopped = True
        self.requests.put(("cancel", -1))

    def trouble(self) -> str:
        """Why a chat could not be answered now, or else an empty string. Any thread may ask."""
        try:
            version = _version(self._probe.describe())
            if not any(replica["state"] == "ready" for replica in self._probe.status()["replicas"]):
                return "no replica of the experts is ready"
        except Error as error:
            return f"the experts cannot be reached: {error}"
        if version == self._version and self._model is not None:
            return ""
        failure = self._failure
        return failure[2] if failure and failure[0] == version else "the model is being reloaded after an update"

    def _receive(self) -> bool:
        """Waits a while if there is nothing to do. Returns whether to go on."""
        is_idle = not (self._running or self._waiting)
        with suppress(queue.Empty):
            self._take(*self.requests.get(is_idle, _IDLE_SECONDS))
            while True:
                self._take(*self.requests.get_nowait())
        return not self._is_stopped

    def _take(self, method: str, id: int, *arguments: Any) -> None:
        if method == "cancel":
            for chat in (*self._waiting, *self._running):
                if chat.id == id:
                    chat.is_cancelled = True
                    self._end(chat, None)
        elif len(self._waiting) + len(self._running) >= _MOST_CHATS:
            self.results.put(([], [], [(id, ResourceExhaustedError(f"{_MOST_CHATS} chats are under way already"))]))
        else:
            self._waiting.append(Chat(id, *arguments))

    def _admit(self) -> None:
        if self._waiting and self._batch is None:
            self._batch = make_batch(self._model, self._takes_images, self._cache_tokens)
        while self._waiting and self._batch:
            chat = self._waiting.pop(0)
            try:
                room = min(self._batch.longest_chat, _context(self._model)) - len(chat.prompt)
                if room < 1 or not chat.prompt:
                    most = f"from 1 to {room + len(chat.prompt) - 1}"
                    raise ValueError(f"the prompt has {len(chat.prompt)} tokens; --cache-tokens allows {most}")
                chat.settings["max_new_tokens"] = int(min(chat.settings["max_new_tokens"], room))
                sampler = Sampler(self._model, chat)
            except Exception as error:  # Whatever a chat's settings raise is that chat's fault alone.
                self._end(chat, ValueError(one_line(error)))
            else:
                self._running[chat] = sampler
                self._batch.add(chat, sampler)

    def _on_token(self, chat: Chat, token: int | Exception) -> bool:
        if isinstance(self._batch, Queue):  # Its step is a whole answer, which may be cancelled meanwhile.
            self._receive()
        if chat.is_cancelled or self._is_stopped:
            return False
        if isinstance(token, Exception):
            self._end(chat, token)
            return False
        chat.tokens.append(token)
        if chat.streams:
            self.results.put(([chat.id], [token], []))
        if token in self._running[chat].end_tokens or chat.has_stopped(self.tokenizer):
            chat.settings["max_new_tokens"] = None  # The answer was not cut short, however long it is.
        elif len(chat.tokens) < chat.settings["max_new_tokens"]:
            return True
        self._end(chat, None if chat.streams else chat.tokens)
        return False

    def _end(self, chat: Chat, result: Any) -> None:
        self._running.pop(chat, None)
        self._restarts.pop(chat.id, None)
        self._waiting = [other for other in self._waiting if other is not chat]
        self.results.put(([], [], [(chat.id, result)]))

    def _recover(self, error: Exception) -> None:
        """The step's cache is lost. After an update, a chat that has shown nothing yet starts again."""
        if not isinstance(error, Error):
            log.error("a step has failed", exc_info=error)
            error = InternalError(f"{type(error).__name__}: {one_line(error)}")
        failed = list(self._running) or self._waiting
        if self._running:
            self._batch = None
        for chat in failed:
            restarts = self._restarts[chat.id] = self._restarts.get(chat.id, 0) + 1
            is_unseen = not (chat.streams and chat.tokens)
            if isinstance(error, WeightsChangedError) and is_unseen and restarts <= _MOST_RESTARTS:
                chat.tokens.clear()
                if self._running.pop(chat, None):
                    self._waiting.append(chat)
            elif isinstance(error, WeightsChangedError):
                self._end(chat, UnavailableError("the model was updated in the middle of this answer; ask again"))
            else:
                self._end(chat, error)

    def _follow_service(self) -> bool:
        """Returns whether the model is the other half of what the service holds. It is reloaded only between chats."""
        served = (self._experts if self._waiting else self._probe).describe()
        version = _version(served)
        if version == self._version and self._model is not None:
            return True
        if self._running:
            return False
        failure = self._failure
        if failure and failure[0] == version and time.monotonic() < failure[1] + _RELOAD_AGAIN_SECONDS:
            raise UnavailableError(failure[2])
        self._batch = None  # Its cache was filled by the old weights.
        try:
            self._reload(served)
        except Exception as cause:
            error = UnavailableError(f"the service now holds {served.origin}, which cannot be loaded here: {cause}")
            log.error("%s", error)
            self._failure = version, time.monotonic(), str(error)
            raise error from None
        log.info("the service holds %s, and so does the engine now", served.origin)
        self._version, self._failure = version, None
        return True

    def _reload(self, served: Description) -> None:
        if self._model is not None:
            with suppress(ConfigError):
                return check_now(self._model, strictly=True)  # Only the experts have changed.
        self._model = None
        gc.collect()  # There may be no room for two models, and this one is in cycles.
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()
        origin = served.origin
        checkpoint = Checkpoint(origin.source, origin.revision or None, origin.adapter or None)
        self._experts.pin()
        try:
            model = self._load(checkpoint, strictly=False)
        except Error as error:
            # The service's path may mean nothing on this machine, where the given one may hold the new weights.
            checkpoint = self._given._replace(adapter=self._given.adapter if origin.adapter else None)
            try:
                model = self._load(checkpoint, strictly=True)
            except Error:
                raise error from None
        if self.on_load:
            self.tokenizer = self.on_load(checkpoint)
        self._model = model
        return None

    def _load(self, checkpoint: Checkpoint, strictly: bool) -> Any:
        name, revision, adapter = checkpoint
        device = "auto" if torch.accelerator.is_available() else None
        model = from_pretrained(name, self._experts, adapter=adapter, revision=revision, device_map=device)
        check_now(model, strictly)
        return model


def _version(served: Description) -> object:
    """An update may change the engine's half alone, which leaves the digest as it was."""
    return served.model_digest, served.model_fingerprint


def _context(model: Any) -> float:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or float("inf")
