"""Which expert sits in which slot. Device `d` of the expert axes holds the `d`-th equal run of slots."""

import math

import numpy as np

from moe_cluster.errors import ConfigError

EMPTY = -1


def slots_per_device(num_experts: int, devices: int, spare_slots: int = 0) -> int:
    """A device has no use for two copies of an expert, so never more than `num_experts`."""
    return min(math.ceil(num_experts / devices) + spare_slots, num_experts)


def has_spare_slots(num_experts: int, devices: int, slots: int) -> bool:
    """Whether experts may have copies. The gaps of an uneven split do not count: they only let experts move."""
    return slots > devices * slots_per_device(num_experts, devices)


def default_placement(num_experts: int, devices: int, spare_slots: int = 0) -> np.ndarray:
    """`expert_of_slot`: checkpoint order, spread as evenly as the counts allow. Spare slots are empty."""
    table = np.full((devices, slots_per_device(num_experts, devices, spare_slots)), EMPTY, np.int32)
    for row, experts in zip(table, np.array_split(np.arange(num_experts), devices), strict=True):
        row[: len(experts)] = experts
    return table.reshape(-1)


def slot_of_expert(expert_of_slot: np.ndarray, num_experts: int) -> np.ndarray:
    """Each expert's first slot."""
    experts, first = np.unique(expert_of_slot, return_index=True)
    if experts[experts != EMPTY].tolist() != list(range(num_experts)):
        raise ConfigError(
            f"a placement must hold each of the {num_experts} experts, and no other; got {expert_of_slot.tolist()}"
        )
    return first[experts != EMPTY].astype(np.int32)


def check_placement(placement: np.ndarray, num_experts: int, devices: int, slots: int) -> None:
    if placement.shape != (slots,) or not np.issubdtype(placement.dtype, np.integer):
        given = f"{placement.dtype}{list(placement.shape)}"
        raise ConfigError(f"there are {slots} slots, so a placement is {slots} whole numbers; got {given}")
    slot_of_expert(placement, num_experts)
    if (placement != EMPTY).sum() > num_experts and not has_spare_slots(num_experts, devices, slots):
        raise ConfigError(f"without spare slots, a placement holds each expert once; got {placement.tolist()}")
    for device, held in enumerate(placement.reshape(devices, -1)):
        if len(set(held[held != EMPTY])) < (held != EMPTY).sum():
            raise ConfigError(f"device {device} would hold an expert twice: {held.tolist()}")
