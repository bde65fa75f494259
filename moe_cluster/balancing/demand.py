"""A layer's recent load. It fades as tokens arrive, not as time passes, so an idle service forgets nothing."""

import numpy as np

from moe_cluster.balancing.planner import Demand
from moe_cluster.calls import LayerInfo

_SAMPLED_TOKENS = 2048


class Window:
    def __init__(self, info: LayerInfo, half_life_tokens: int) -> None:
        self._top_k, self._half_life_pairs = info.routing.top_k, half_life_tokens * info.routing.top_k
        self._counts = np.zeros(info.num_experts)
        self._samples: np.ndarray = np.zeros((0, self._top_k), np.int16)

    def add(self, counts: np.ndarray, sample: np.ndarray) -> None:
        """Some steps: each expert's pairs, and the experts of a few of its rows, `top_k` at a time."""
        self._counts = self._counts * 0.5 ** (counts.sum() / self._half_life_pairs) + counts
        routes = sample.astype(np.int16).reshape(-1, self._top_k)
        self._samples = np.concatenate([self._samples, routes[routes.max(axis=1) >= 0]])[-_SAMPLED_TOKENS:]

    def demand(self) -> Demand:
        return Demand(self._counts, self._samples)
