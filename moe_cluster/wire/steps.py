"""A step: the rows that every host of a mesh computes together, and how they are cut into token shards."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moe_cluster.spec import Source


class Step(NamedTuple):
    layer: int
    source: Source
    bucket: int
    version: int = 0  # of the resident layers. A new one swaps in the layer that the hosts have prepared.


class ShardResult(NamedTuple):
    y: np.ndarray  # [real rows, hidden]
    pairs: np.ndarray  # [slots]: how many token-expert pairs each slot computed
    sampled_slots: np.ndarray  # [rows * top_k]: the slots that a few of the rows went to, or -1


class StepResult(NamedTuple):
    """The results of all shards, in order."""

    y: np.ndarray  # [tokens, hidden]
    pairs: np.ndarray  # [shards, slots]
    sampled_slots: np.ndarray


Collect = Callable[[], dict[int, ShardResult]]  # It waits for a step, and returns this host's answers by shard.


@dataclass(frozen=True)
class HostRole:
    """A host's part in a step. It follows from the devices that the host really has, never from its rank."""

    shards: int  # in the whole mesh
    needs: tuple[int, ...]  # the shards on its devices
    answers: tuple[int, ...]  # those of them that it alone returns


def shard_rows(tokens: int, shard_size: int, shard: int) -> slice:
    """Which of `tokens` rows fall in a shard, when they fill the shards in order."""
    return slice(min(shard * shard_size, tokens), min((shard + 1) * shard_size, tokens))


def join_results(results: Mapping[int, ShardResult]) -> StepResult:
    ys, pairs, samples = zip(*(results[shard] for shard in range(len(results))), strict=True)
    filled = [y for y in ys if len(y)] or ys[:1]
    return StepResult(
        filled[0] if len(filled) == 1 else np.concatenate(filled), np.stack(pairs), np.concatenate(samples)
    )
