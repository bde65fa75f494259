"""Which expert sits in which slot. Device `d` of the expert axes holds the `d`-th equal run of slots."""

import math

import numpy as np

from moe_cluster.errors import ConfigError

EMPTY = -1


def slots_per_device(num_experts: int, devices: int) -> int:
    return math.ceil(num_experts / devices)


def default_placement(num_experts: int, devices: int) -> np.ndarray:
    """`expert_of_slot`: checkpoint order, spread as evenly as the counts allow."""
    table = np.full((devices, slots_per_device(num_experts, devices)), EMPTY, np.int32)
    for row, experts in zip(table, np.array_split(np.arange(num_experts), devices), strict=True):
        row[: len(experts)] = experts
    return table.reshape(-1)


def slot_of_expert(expert_of_slot: np.ndarray, num_experts: int) -> np.ndarray:
    """The inverse of a placement, which must hold every expert once."""
    (filled,) = np.nonzero(expert_of_slot != EMPTY)
    if sorted(expert_of_slot[filled]) != list(range(num_experts)):
        raise ConfigError(f"a placement must hold each of the {num_experts} experts once; got {expert_of_slot}")
    return filled[np.argsort(expert_of_slot[filled])].astype(np.int32)
