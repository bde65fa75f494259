"""Attention for each chat of a batch apart.

transformers lays all chats end to end and masks them from each other, which takes a time that grows with the square of
their number. A GPU hardly notices. On a CPU it would be a third of a step of sixteen.
"""

from itertools import pairwise
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

_NAME = "sdpa_by_chat"
_stock = AttentionInterface()["sdpa"]


def attend_by_chat(model: Any) -> None:
    """Once the batch has been set up, since that accepts only transformers' own kinds of attention."""
    if model.config._attn_implementation == "sdpa" and model.device.type == "cpu":
        AttentionInterface.register(_NAME, _attend)
        AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(_NAME)


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """The tensors are `[1, heads, tokens, size]`."""
    queries, keys = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    is_plain = isinstance(keys, torch.Tensor) and attention_mask is not None and "position_bias" not in options
    if not (is_plain and queries is not None and keys is not None and keys[-1] == key.shape[2]):
        return _stock(module, query, key, value, attention_mask, **options)
    answers = [
        _stock(module, query[:, :, a:b], key[:, :, c:d], value[:, :, c:d], attention_mask[..., a:b, c:d], **options)[0]
        for (a, b), (c, d) in zip(pairwise(queries.tolist()), pairwise(keys.tolist()), strict=True)
    ]
    return torch.cat(answers, dim=1), None
