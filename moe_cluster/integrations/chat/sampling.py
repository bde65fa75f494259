"""One chat's state, and the choice of its next token. Every chat in a batch has settings and a seed of its own."""

from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(eq=False)
class Chat:
    id: int
    inputs: dict[str, Any]
    settings: dict[str, Any]  # `generate`'s keywords. The handler reads `max_new_tokens` again, for the finish reason.
    streams: bool
    tokens: list[int] = field(default_factory=list)  # of the answer
    is_cancelled: bool = False

    @property
    def prompt(self) -> list[int]:
        return torch.as_tensor(self.inputs["input_ids"]).reshape(-1).tolist()

    def has_stopped(self, tokenizer: Any) -> bool:
        """Whether its answer has just reached a stop string. Each token is at least a byte of text."""
        stops = self.settings.get("stop_strings") or ()
        if not stops:
            return False
        tail = tokenizer.decode(self.tokens[-max(len(stop.encode()) for stop in stops) - 1 :])
        return any(stop in tail for stop in stops)


class Sampler:
    """Does what `model.generate` would with a chat's settings. Its two penalties are OpenAI's."""

    def __init__(self, model: Any, chat: Chat) -> None:
        settings = {name: value for name, value in chat.settings.items() if value is not None}
        seed = settings.pop("seed", None)
        self._penalties = settings.pop("frequency_penalty", 0.0), settings.pop("presence_penalty", 0.0)
        config, _ = model._prepare_generation_config(None, **settings)
        self._chat = chat
        self._prompt = chat.prompt
        model._prepare_special_tokens(config, True, model.device)
        prompt = torch.tensor([self._prompt], device=model.device)
        config.max_length = len(self._prompt) + config.max_new_tokens
        self._processors = model._get_logits_processor(config, len(self._prompt), prompt, device=model.device)
        self._random = torch.Generator(model.device) if config.do_sample else None
        if self._random:
            self._random.seed() if seed is None else self._random.manual_seed(seed % 2**64)
        self.end_tokens: list[int] = [] if config.eos_token_id is None else config._eos_token_tensor.tolist()
        self.error: ValueError | None = None

    def choose(self, scores: torch.Tensor) -> None:
        """Changes the logits `[1, vocabulary]` in place, so that the largest is the chosen token's."""
        try:
            if any(self._penalties) and self._chat.tokens:
                seen, counts = torch.tensor(self._chat.tokens, device=scores.device).unique(return_counts=True)
                scores[0, seen] -= self._penalties[0] * counts + self._penalties[1]
            if self._processors:
                so_far = torch.tensor([self._prompt + self._chat.tokens], device=scores.device)
                scores.copy_(self._processors(so_far, scores))
            if self._random:
                scores[0, torch.multinomial(scores.softmax(-1), 1, generator=self._random)] = torch.inf
        except Exception as error:  # One chat's settings must not fail its batch.
            self.error = ValueError(f"no token can be chosen with these settings: {error}")
