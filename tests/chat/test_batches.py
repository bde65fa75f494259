"""Every family gives `generate`'s own tokens in a batch, or is seen not to fit one."""

import pytest
import torch
import transformers

from moe_cluster.checkpoint.families import REFUSED
from moe_cluster.integrations.chat.batches import ContinuousBatch, make_batch
from moe_cluster.integrations.chat.sampling import Chat, Sampler
from tests import census
from tests.checkpoints import tiny_model

PROMPTS = [[5, 6, 7], [9], list(range(10, 90))]
TEXT_MODELS = [name for name in census.moe_types() if census.auto_class(name) is transformers.AutoModelForCausalLM]
BATCHED = {"granitemoe": True, "deepseek_v3": True, "gpt_oss": True, "qwen3_next": False}


def check(model):
    model.generation_config.eos_token_id = None
    right = [model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False) for prompt in PROMPTS]
    batch = make_batch(model, takes_images=False, cache_tokens=512)
    settings = {"max_new_tokens": 6, "do_sample": False}
    chats = [Chat(id, {"input_ids": prompt}, dict(settings), streams=False) for id, prompt in enumerate(PROMPTS)]
    for chat in chats:
        batch.add(chat, Sampler(model, chat))
    for _ in range(12):
        batch.step(lambda chat, token: chat.tokens.append(token) or len(chat.tokens) < 6)
    assert [chat.prompt + chat.tokens for chat in chats] == [tokens[0].tolist() for tokens in right]
    return isinstance(batch, ContinuousBatch)


@pytest.mark.parametrize("model_type", BATCHED)
def test_the_main_kinds_of_attention(model_type):
    assert check(tiny_model(model_type, initializer_range=0.2)) == BATCHED[model_type]


def test_a_model_whose_audio_tower_has_an_attention_of_its_own():
    check(census.build("gemma4"))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", [name for name in TEXT_MODELS if name not in REFUSED])
def test_every_family_of_text_models(model_type):
    check(census.build(model_type))
