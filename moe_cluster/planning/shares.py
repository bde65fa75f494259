"""How an expert's tokens are shared among its copies. The layer runs this in JAX, and the planner in NumPy."""

from typing import Any

import numpy as np

from moe_cluster.planning.slots import EMPTY

ROUNDS = 8


def even_shares(siblings: Any) -> Any:
    """`siblings[slots, slots]` says which slots hold the same expert."""
    return 1 / siblings.sum(axis=1)


def better_shares(shares: Any, counts: Any, siblings: Any, devices: int) -> Any:
    """One round: copies on busy devices give way to their siblings. `counts` are each slot's whole expert's."""
    load = (shares * counts).reshape(devices, -1).sum(axis=1, keepdims=True) + 1
    parts = (shares.reshape(devices, -1) * (load.mean() / load) ** 2).reshape(-1)
    return parts / (siblings * parts).sum(axis=1)


def device_load(table: np.ndarray, counts: np.ndarray, rounds: int = ROUNDS) -> np.ndarray:
    """Each device's token-expert pairs, from each expert's, under the placement `table[devices, slots of each]`."""
    experts = table.reshape(-1)
    siblings, counts = experts[:, None] == experts, np.where(experts == EMPTY, 0, counts[experts])
    shares = even_shares(siblings)
    for _ in range(rounds):
        shares = better_shares(shares, counts, siblings, len(table))
    return (shares * counts).reshape(table.shape).sum(axis=1)


def imbalance(load: np.ndarray) -> float:
    """The busiest device over the mean."""
    return float(load.max() / load.mean()) if load.any() else 1.0
