"""The two ways to run chats: all together in each step, or one after another for a model that cannot be batched."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
import transformers
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingLogitsProcessor,
    ContinuousBatchingLogitsProcessorList,
)

from moe_cluster.errors import Error, one_line
from moe_cluster.integrations.chat.attention import attend_by_chat
from moe_cluster.integrations.chat.sampling import Chat, Sampler

log = logging.getLogger(__name__)

_PAGE_TOKENS = 16  # Chats that begin alike share whole pages, such as those of a system prompt.
_STEP_TOKENS = 512  # A longer prompt is read over several steps, so that the other chats go on meanwhile.
# It is given a chat and its new token, or its error. It returns whether the chat goes on.
OnToken = Callable[[Chat, int | Exception], bool]


class ChatBatch(Protocol):
    longest_chat: float  # in tokens, with its prompt

    def add(self, chat: Chat, sampler: Sampler) -> None: ...

    def step(self, on_token: OnToken) -> None:
        """If it raises, the batch cannot be used again."""


def make_batch(model: Any, takes_images: bool, cache_tokens: int) -> ChatBatch:
    """Raises the service's errors, since it runs the model."""
    _restore_attention(model)
    why = "it takes images"
    if not takes_images:
        try:
            return ContinuousBatch(model, cache_tokens)
        except Error:
            raise
        except Exception as error:  # of any kind: its code was not written for a paged cache
            _restore_attention(model)
            why = one_line(error)
    log.warning("chats are answered one after another, since transformers cannot batch this model: %s", why)
    return Queue(model, cache_tokens)


def _restore_attention(model: Any) -> None:
    """A batch changes it. Each part of the model gets its own back, since a tower may lack the text model's."""
    configs = {"": model.config} | {name: getattr(model.config, name) for name in model.config.sub_configs}
    names = {part: getattr(config, "_attn_implementation", None) for part, config in configs.items()}
    stock = {part: name.removeprefix("paged|").removesuffix("_by_chat") for part, name in names.items() if name}
    model.set_attn_implementation(stock)


class ContinuousBatch:
    """transformers' scheduler and paged cache, stepped by our own thread, so that a failure is ours to handle."""

    def __init__(self, model: Any, cache_tokens: int) -> None:
        self._model = model
        self._chats: dict[str, tuple[Chat, Sampler]] = {}
        settings = transformers.ContinuousBatchingConfig(
            page_size=_PAGE_TOKENS,
            num_blocks=-(-cache_tokens // _PAGE_TOKENS),
            max_batch_tokens=_STEP_TOKENS,
            use_cuda_graph=False,  # A replay would skip the calls to the experts.
            use_async_batching=False,
            auto_switch_to_flash=False,  # It would fetch a kernel from the hub.
        )
        greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
        self._manager = model.init_continuous_batching(greedy, settings)
        self._manager.logit_processor = ContinuousBatchingLogitsProcessorList([_EachChatsOwn(self._chats)])
        self._manager.logit_processor.tensors_required = 1
        self._manager.warmup()
        self.longest_chat: float = min(cache_tokens, self._manager.batch_processor.cache.max_single_request_tokens)
        attend_by_chat(model)
        self._try_out()

    def add(self, chat: Chat, sampler: Sampler) -> None:
        self._chats[str(chat.id)] = chat, sampler
        self._manager.add_request(chat.prompt, str(chat.id), chat.settings["max_new_tokens"], streaming=True)

    def step(self, on_token: OnToken) -> None:
        for id in [id for id, (chat, _) in self._chats.items() if chat.is_cancelled]:
            self._remove(id)
        processor = self._manager.batch_processor
        if processor.prepare_next_batch():
            processor._generation_step(self._model)
            processor.update_batch()
        for output in self._outputs():
            chat, sampler = self._chats[output.request_id]
            error = sampler.error or (output.error and RuntimeError(output.error))
            if not on_token(chat, error or output.generated_tokens[-1]):
                self._remove(output.request_id)

    def _outputs(self) -> Iterator[Any]:
        while output := self._manager.get_result(timeout=0):
            if output.request_id in self._chats:
                yield output

    def _remove(self, id: str) -> None:
        del self._chats[id]
        self._manager.cancel_request(id)
        # After an eviction the scheduler admits nothing until a chat ends, and a cancelled one does not count there.
        self._manager.batch_processor.scheduler.block_new_requests = False

    def _try_out(self) -> None:
        """A prompt and then a token, since some models fail only when they read the cache."""
        chat = Chat(-1, {"input_ids": [0, 1]}, {"max_new_tokens": 2, "do_sample": False}, streams=False)
        self.add(chat, Sampler(self._model, chat))
        self.step(lambda *_: True)
        self.step(lambda *_: False)


class _EachChatsOwn(ContinuousBatchingLogitsProcessor):
    """transformers' own batched sampling has one seed and one set of penalties for all."""

    def __init__(self, chats: dict[str, tuple[Chat, Sampler]]) -> None:
        self.supported_kwargs: dict[str, type] = {}
        self.ignored_kwargs = ()
        self._chats = chats
        self._rows: list[Sampler] = []

    def fill_defaults(self, _: torch.Tensor) -> None:
        pass

    def prepare_tensor_args(self, requests: list[Any]) -> torch.Tensor:
        self._rows = [self._chats[request.state.request_id][1] for request in requests]
        return torch.zeros(0, dtype=torch.int32)

    def __call__(self, scores: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        for row, sampler in enumerate(self._rows):
            sampler.choose(scores[row : row + 1])
        return scores


class Queue:
    """Each step is one whole answer, by `model.generate`."""

    def __init__(self, model: Any, cache_tokens: int) -> None:
        self.longest_chat: float = cache_tokens
        self._model = model
        self._chats: list[tuple[Chat, Sampler]] = []

    def add(self, chat: Chat, sampler: Sampler) -> None:
        self._chats.append((chat, sampler))

    def step(self, on_token: OnToken) -> None:
        self._chats = [one for one in self._chats if not one[0].is_cancelled]
        if not self._chats:
            return
        (chat, sampler), device = self._chats.pop(0), self._model.device

        def choose(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            sampler.choose(scores)
            return scores

        def has_ended(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            return torch.tensor([not on_token(chat, sampler.error or int(ids[0, -1]))], device=device)

        inputs = {name: _as_batch(value, device) for name, value in chat.inputs.items()}
        # The sampler has applied the model's own defaults, so they must not be applied again.
        greedy = transformers.GenerationConfig(do_sample=False, max_new_tokens=chat.settings["max_new_tokens"])
        defaults, self._model.generation_config = self._model.generation_config, greedy
        try:
            self._model.generate(**inputs, logits_processor=[choose], stopping_criteria=[has_ended])
        finally:
            self._model.generation_config = defaults


def _as_batch(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return torch.tensor([value], device=device)
    return value.to(device) if isinstance(value, torch.Tensor) else value
