"""transformers' handlers, made to do as OpenAI's API does: no field is ignored, and no stop string is returned."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any

from fastapi.responses import JSONResponse
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import EngineClient
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.utils import BaseHandler, Modality, ReasoningText, _StreamError

_MOST_STOPS, _LONGEST_STOP = 16, 256
# Fields that no answer depends on.
_HARMLESS = {
    *("model", "user", "metadata", "store", "service_tier", "prediction", "stream", "stream_options"),
    *("safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
}
_SAMPLING = {"temperature", "top_p", "seed", "generation_config"}
_PENALTIES = {"max_tokens", "frequency_penalty", "presence_penalty", "stop"}
# What the field `generation_config` may set. transformers has more, which only its own `generate` applies.
_SETTINGS = {
    *("max_new_tokens", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "eos_token_id", "stop_strings"),
}
# For other fields: the values that ask for nothing but what is done anyway. Null always does.
_USUAL: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "logprobs": [False],
    "top_logprobs": [0],
    "echo": [False],
    "include": [[]],
    "suffix": [""],
    "logit_bias": [{}],
    "response_format": [{"type": "text"}],
    "text": [{}, {"format": {"type": "text"}}],
    "tool_choice": ["auto"],
    "parallel_tool_calls": [True],
    "modalities": [["text"]],
    "truncation": ["disabled"],
    "background": [False],
}
_USUAL_WITHOUT_TOOLS: dict[str, list[Any]] = {"tool_choice": ["auto", "none"], "parallel_tool_calls": [True, False]}
_COMPLETED = '"type":"response.completed"'
_CUT_SHORT = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
_TEXT = {"text", "input_text", "output_text"}
_PICTURES = {"image_url", "input_image", "video_url"}
_PARTS = {  # of a message
    Modality.LLM: _TEXT,
    Modality.VLM: _TEXT | _PICTURES,
    Modality.MULTIMODAL: _TEXT | _PICTURES | {"input_audio", "audio_url"},
}


class RefusedField(ValueError):
    def __init__(self, field: str, why: str) -> None:
        super().__init__(f"{field}: {why}")
        self.field = field


def openai_error(message: str, status: int, field: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"message": message, "type": kind, "param": field, "code": code}


class _Strict(BaseHandler):
    needed: str  # the field without which there is nothing to answer
    honoured: set[str]

    def _validate_request(self, body: dict[str, Any]) -> None:
        if not body.get(self.needed):
            raise RefusedField(self.needed, "it is required")
        allowed = _USUAL if body.get("tools") else _USUAL | _USUAL_WITHOUT_TOOLS
        for field, value in body.items():
            if value is None or field in {self.needed, *self.honoured, *_HARMLESS}:
                continue
            # Python takes 0 for False, and `logprobs: 0` does ask for something.
            if not any(
                value == one and isinstance(value, bool) == isinstance(one, bool) for one in allowed.get(field, ())
            ):
                usual = f"only {json.dumps(_USUAL[field][0])} is" if field in _USUAL else "it is not"
                raise RefusedField(field, f"{usual} supported")

    def render_messages(self, engine: Any, messages: list[dict[str, Any]], body: dict[str, Any]) -> Any:
        for content in (message.get("content") for message in messages):
            for kind in (part["type"] for part in content) if isinstance(content, list) else ():
                if kind not in _PARTS[engine.modality]:
                    raise RefusedField(self.needed, f"this model takes no {kind}")
        return super().render_messages(engine, messages, body)

    def _build_generation_kwargs(self, body: dict[str, Any], defaults: Any) -> dict[str, Any]:
        if others := sorted(set(json.loads(body.get("generation_config") or "{}")) - _SETTINGS):
            raise RefusedField("generation_config", f"{others[0]} is not supported")
        # transformers would take the frequency penalty for its own repetition penalty.
        settings = super()._build_generation_kwargs(body | {"frequency_penalty": None}, defaults)
        for field in "frequency_penalty", "presence_penalty":
            settings[field] = float(body.get(field) or 0)
            if not abs(settings[field]) <= 2:
                raise RefusedField(field, "expected a number from -2 to 2")
        if (temperature := body.get("temperature")) is not None:
            if not 0 <= float(temperature) < float("inf"):
                raise RefusedField("temperature", "expected a number of at least 0")
            settings["do_sample"] = float(temperature) > 0  # even if the model's own default is greedy
        if not 0 <= (settings["top_p"] or 0) <= 1:
            raise RefusedField("top_p", "expected a number from 0 to 1")
        if biases := settings.pop("sequence_bias", None):
            settings["sequence_bias"] = {token: float(bias) for token, bias in dict(biases).items()}
        if not settings["do_sample"]:
            settings |= {"temperature": None, "top_k": None, "top_p": None}
        if not isinstance(settings["max_new_tokens"], int) or settings["max_new_tokens"] < 1:
            raise RefusedField("max_tokens", "expected a whole number of at least 1")
        stops = settings.get("stop_strings") or defaults.stop_strings or []
        stops = [stops] if isinstance(stops, str) else stops
        is_short_list = isinstance(stops, list) and len(stops) <= _MOST_STOPS
        if not (is_short_list and all(isinstance(stop, str) and 0 < len(stop) <= _LONGEST_STOP for stop in stops)):
            raise RefusedField("stop", f"expected up to {_MOST_STOPS} strings of 1 to {_LONGEST_STOP} characters")
        return settings | {"stop_strings": stops or None}


class Chats(_Strict, ChatCompletionHandler):
    needed = "messages"
    honoured = _SAMPLING | _PENALTIES | {"max_completion_tokens", "logit_bias", "tools", "chat_template_kwargs"}

    async def _non_streaming(
        self, request_id: str, engine: Any, inputs: Any, settings: dict[str, Any], tools: Any = None
    ) -> JSONResponse:
        """A model that reasons or calls tools has its answer parsed from the tokens, stop string and all."""
        answer = json.loads((await super()._non_streaming(request_id, engine, inputs, settings, tools)).body)
        message = answer["choices"][0]["message"]
        for part in message.keys() & {"content", "reasoning_content"}:
            message[part] = _before_stop(message[part], settings["stop_strings"] or ())
        return JSONResponse(answer)


class Completions(_Strict, CompletionHandler):
    needed = "prompt"
    honoured = _SAMPLING | _PENALTIES


class Responses(_Strict, ResponseHandler):
    needed = "input"
    honoured = _SAMPLING | {"instructions", "max_output_tokens", "tools"}

    async def _non_streaming(self, *arguments: Any) -> JSONResponse:
        answer = json.loads((await super()._non_streaming(*arguments)).body)
        return JSONResponse(answer | (_CUT_SHORT if _was_cut_short(answer, arguments[-1]) else {}))

    def _streaming(self, *arguments: Any) -> Any:
        async def with_true_end(pieces: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
            async with aclosing(pieces):
                async for piece in pieces:
                    event = json.loads(piece.removeprefix("data: ")) if _COMPLETED in piece else None
                    if event and _was_cut_short(event["response"], arguments[-1]):
                        event |= {"type": "response.incomplete", "response": event["response"] | _CUT_SHORT}
                        piece = f"data: {json.dumps(event)}\n\n"
                    yield piece

        stream = super()._streaming(*arguments)
        stream.body_iterator = with_true_end(stream.body_iterator)
        return stream


def _was_cut_short(response: dict[str, Any], settings: dict[str, Any]) -> bool:
    """transformers calls every response completed."""
    return bool(response["usage"]["output_tokens"] == settings["max_new_tokens"])


class EngineLink(EngineClient):
    """The handlers' end of the engine's two queues."""

    async def generate_non_streaming(self, inputs: Any, settings: dict[str, Any]) -> tuple[str, int, list[int]]:
        text, prompt_tokens, tokens = await super().generate_non_streaming(inputs, settings)
        return _before_stop(text, settings["stop_strings"] or ()), prompt_tokens, tokens

    def generate_streaming(
        self, inputs: Any, settings: dict[str, Any], **options: Any
    ) -> tuple[asyncio.Queue[Any], Any]:
        pieces, streamer = super().generate_streaming(inputs, settings, **options)
        if stops := settings["stop_strings"]:
            pieces.put_nowait = _UpToStop(stops, pieces.put_nowait).put
        return pieces, streamer


class _UpToStop:
    """Passes a stream's text on, and holds back an end that may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], send: Callable[[Any], None]) -> None:
        self._stops = stops
        self._send = send
        self._held = ""
        self._kind: type[str] = str  # of the held text: the answer, or reasoning
        self._has_stopped = False

    def put(self, item: Any) -> None:
        if type(item) is not self._kind:
            self._release(len(self._held))
        if type(item) not in (str, ReasoningText):
            self._send(item)
        elif not self._has_stopped:
            self._kind, text = type(item), self._held + item
            self._held = _before_stop(text, self._stops)
            self._has_stopped = self._held != text
            starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
            self._release(len(self._held) if self._has_stopped else next(starts, len(text)))

    def _release(self, count: int) -> None:
        if count:
            self._send(self._kind(self._held[:count]))
        self._held = self._held[count:]


async def _with_shaped_errors(pieces: asyncio.Queue[Any]) -> list[Any]:
    items = await BaseHandler.read_queue_outputs(pieces)
    return [_StreamError(openai_error(one.msg, 500)) if isinstance(one, _StreamError) else one for one in items]


Chats.read_queue_outputs = Completions.read_queue_outputs = staticmethod(_with_shaped_errors)


def _before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.find(stop) for stop in stops if stop in text), default=len(text))]
