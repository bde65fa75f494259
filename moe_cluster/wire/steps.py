"""A step: the rows that every host of a mesh computes together, and how they are cut into token shards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moe_cluster.spec import Source

Rows = Sequence[np.ndarray]  # some rows of each of a `Call`'s arrays
Shards = Mapping[int, Sequence[Rows]]  # the real rows of each token shard on this host, in the pieces that they came in


class Step(NamedTuple):
    layer: int
    source: Source
    bucket: int
    version: int = 0  # of the resident layers. A new one swaps in the layer that the hosts have prepared.
    dtype: np.dtype | None = None  # of x and y. None is the layer's own.


class ShardResult(NamedTuple):
    y: np.ndarray  # [real rows, hidden]
    pairs: np.ndarray  # [slots]: how many token-expert pairs each slot computed
    sampled_slots: np.ndarray  # [rows * top_k]: the slots that a few of the rows went to, or -1
    bad_rows: Sequence[int] = ()  # those that held a NaN, an infinity or an unknown id. Their answers mean nothing.


# It waits for a step, and returns the answers of those shards of this host that had rows.
Collect = Callable[[], dict[int, ShardResult]]


@dataclass(frozen=True)
class HostRole:
    """A host's part in a step. It follows from the devices that the host really has, never from its rank."""

    shards: int  # in the whole mesh
    needs: tuple[int, ...]  # the shards on its devices
    answers: tuple[int, ...]  # those of them that it alone returns

    def room(self, bucket: int) -> int:
        """The most rows that it can put in a step."""
        return bucket // self.shards * len(self.answers)


def shard_rows(tokens: int, shard_size: int, shard: int) -> slice:
    """Which of `tokens` rows fall in a shard, when they fill the shards in order."""
    return slice(min(shard * shard_size, tokens), min((shard + 1) * shard_size, tokens))
