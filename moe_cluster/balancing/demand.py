"""A layer's recent load. It fades as tokens arrive, not as time passes, so an idle service forgets nothing."""

from collections import deque

import numpy as np

from moe_cluster.balancing.planner import Demand
from moe_cluster.calls import LayerInfo

_SAMPLED_STEPS = 128
_SAMPLED_TOKENS = 2048


class Window:
    def __init__(self, info: LayerInfo, half_life_tokens: int) -> None:
        self._top_k, self._half_life_pairs = info.routing.top_k, half_life_tokens * info.routing.top_k
        self._counts = np.zeros(info.num_experts)
        self._samples: deque[np.ndarray] = deque([np.zeros(0, np.int16)], _SAMPLED_STEPS)

    def add(self, counts: np.ndarray, sample: np.ndarray) -> None:
        """One step: each expert's pairs, and the experts of a few of its rows, `top_k` at a time."""
        self._counts = self._counts * 0.5 ** (counts.sum() / self._half_life_pairs) + counts
        self._samples.append(sample.astype(np.int16).reshape(-1))

    def demand(self) -> Demand:
        routes = np.concatenate(self._samples).reshape(-1, self._top_k)
        return Demand(self._counts, routes[routes.max(axis=1) >= 0][-_SAMPLED_TOKENS:])
