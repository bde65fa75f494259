"""What happened between two status replies, whose own counts run from the start."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moe_cluster.wire.moe_pb2_dicts import StatusReplyDict


class RecentLoad(NamedTuple):
    layer: int
    experts: np.ndarray
    devices: np.ndarray


def growth(now: Sequence[float], before: Sequence[float] | None) -> np.ndarray:
    """Counts that fell were reset, by a rebalance or a restart, and then all that they hold is new."""
    counts = np.array(now)
    if before is None or len(before) != len(now):
        return counts
    grown = counts - before
    return counts if (grown < 0).any() else grown


def recent_loads(status: StatusReplyDict, earlier: StatusReplyDict | None) -> Iterator[RecentLoad]:
    before = {layer["layer"]: layer for layer in earlier["layers"]} if earlier else {}
    for layer in status["layers"]:
        then = before.get(layer["layer"])
        experts = growth(layer["expert_load"], then["expert_load"] if then else None)
        yield RecentLoad(layer["layer"], experts, growth(layer["device_load"], then["device_load"] if then else None))


def quantile(share: float, bounds: Sequence[float], counts: np.ndarray) -> float:
    """The upper bound of the histogram's bucket that holds it."""
    return [*bounds, float("inf")][int(np.searchsorted(counts.cumsum(), share * counts.sum()))]
