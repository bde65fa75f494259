"""The requests that `bench` sends. They are made beforehand, so that making them is not timed."""

import math
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np

from moe_cluster.calls import LayerInfo, row_layout
from moe_cluster.spec import Source

_LEAST_TOKENS = 4096  # over all requests, so that the routes are a fair sample of their distribution


class ForwardKeywords(TypedDict):
    layer: int
    x: np.ndarray
    topk_ids: NotRequired[np.ndarray]
    topk_weights: NotRequired[np.ndarray]


def make_requests(layers: Sequence[LayerInfo], tokens: int, skew: float | None, seed: int) -> list[ForwardKeywords]:
    """For each layer in turn. Without `skew` the model routes; with it, each layer has favourites of its own."""
    rng = np.random.default_rng(seed)
    turns = math.ceil(_LEAST_TOKENS / tokens / len(layers))
    sources: list[Source] = ["router" if skew is None and not info.routing.by_client else "topk" for info in layers]
    kinds = [row_layout(info, source)[0] for info, source in zip(layers, sources, strict=True)]
    rows = {
        (hidden, dtype): rng.standard_normal((turns, tokens, hidden), np.float32).astype(dtype)
        for hidden, dtype in dict.fromkeys(kinds)
    }
    favourites = [rng.permutation(info.num_experts).astype(np.int32) for info in layers]
    requests = []
    for turn in range(turns):
        for info, source, kind, experts in zip(layers, sources, kinds, favourites, strict=True):
            request: ForwardKeywords = {"layer": info.layer, "x": rows[kind][turn]}
            if source == "topk":
                ids = experts[_zipf_ranks(rng, tokens, info, skew or 0)]
                request |= {"topk_ids": ids, "topk_weights": np.full(ids.shape, 1 / ids.shape[1], np.float32)}
            requests.append(request)
    return requests


def _zipf_ranks(rng: np.random.Generator, tokens: int, info: LayerInfo, skew: float) -> np.ndarray:
    """Draws without replacement, rank r with weight `(r + 1) ** -skew`, by the Gumbel top-k trick."""
    keys = rng.gumbel(size=(tokens, info.num_experts)) - skew * np.log1p(np.arange(info.num_experts))
    return np.argsort(-keys, axis=1)[:, : info.routing.top_k]
