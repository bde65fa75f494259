"""Decodes with one compiled JAX program for each token: a transformers model under torchax, with remote experts.

python examples/compiled_decode.py ibm-granite/granite-3.1-1b-a400m-instruct localhost:50051 "The capital of France is"
"""

import sys

import jax
import numpy as np
import torch
import transformers

from moe_cluster import own_errors
from moe_cluster.integrations.torchax import shard_model
from moe_cluster.integrations.transformers import from_pretrained

# isort: split
import torchax  # after ours, which mends it
from torchax.interop import jax_view, torch_view

NEW_TOKENS = 8
name, address, text = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tokens = tokenizer.encode(text)
prompt_length = len(tokens)

model = shard_model(from_pretrained(name, address), jax.sharding.Mesh(jax.devices()[:1], ("data",)))
weights = jax_view(dict(model.named_parameters()) | dict(model.named_buffers()))

config, longest = model.config, prompt_length + NEW_TOKENS
head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
shape = config.num_hidden_layers, 2, 1, config.num_key_value_heads, longest, head_size
cache = jax.numpy.zeros(shape, next(iter(weights.values())).dtype)


class FixedCache:
    """Keys and values in one array of a fixed shape, so that every step is the same program."""

    def __init__(self, array: jax.Array, position: jax.Array) -> None:
        self.array = array
        self.position = position

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, **_: object) -> list[torch.Tensor]:
        new = jax.numpy.stack(jax_view([keys, values]))[None].astype(self.array.dtype)
        self.array = jax.lax.dynamic_update_slice(self.array, new, (layer, 0, 0, 0, self.position, 0))
        return torch_view(list(self.array[layer]))


@jax.jit(donate_argnames="cache")
def step(weights: dict[str, jax.Array], cache: jax.Array, token: int, position: int) -> tuple[jax.Array, jax.Array]:
    """Attention and the routers are compiled. Each layer's experts are a call to the service, from inside."""
    past = FixedCache(cache, position)
    inputs = {
        "input_ids": jax.numpy.full((1, 1), token),
        "position_ids": jax.numpy.full((1, 1), position),
        "attention_mask": (np.arange(longest) <= position)[None, None, None],
    }
    with torchax.default_env(), torch.no_grad():
        output = torch.func.functional_call(
            model, torch_view(weights), (), torch_view(inputs) | {"past_key_values": past}
        )
    return past.array, jax_view(output.logits).argmax()


with own_errors():
    for position in range(longest - 1):
        cache, best = step(weights, cache, tokens[position], position)
        if position >= prompt_length - 1:
            tokens.append(int(best))
print(tokenizer.decode(tokens[prompt_length:]))
