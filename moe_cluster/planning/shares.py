"""How an expert's tokens are shared among its copies. The layer runs this in JAX, and the planner in NumPy."""

from typing import Any, NamedTuple

import numpy as np

from moe_cluster.planning.slots import EMPTY

ROUNDS = 8


class Copies(NamedTuple):
    """The slots whose expert is in another too. They are few, so this stays small however many experts there are."""

    counts: Any  # [copies]: the pairs of each one's whole expert
    siblings: Any  # [copies, copies]: which of them hold the same expert
    on_device: Any  # [devices, copies]: which of them each device holds
    other_load: Any  # [devices]: the pairs of their other slots

    def even_shares(self) -> Any:
        return 1 / self.siblings.sum(axis=1)

    def load(self, shares: Any) -> Any:
        return self.other_load + (self.on_device * shares * self.counts).sum(axis=1)

    def better_shares(self, shares: Any) -> Any:
        """One round: copies on busy devices give way to their siblings."""
        load = self.load(shares) + 1
        parts = shares * (self.on_device * (load.mean() / load[:, None]) ** 2).sum(axis=0)
        return parts / (self.siblings * parts).sum(axis=1)


def device_load(table: np.ndarray, counts: np.ndarray, rounds: int = ROUNDS) -> np.ndarray:
    """Each device's token-expert pairs, from each expert's, under the placement `table[devices, slots of each]`."""
    is_held = table != EMPTY
    is_copy = is_held & (np.bincount(table[is_held])[table] > 1)
    experts, devices = table[is_copy], np.nonzero(is_copy)[0]
    other_load = np.where(is_held & ~is_copy, counts[table], 0).sum(axis=1)
    copies = Copies(counts[experts], experts[:, None] == experts, devices == np.arange(len(table))[:, None], other_load)
    shares = copies.even_shares()
    for _ in range(rounds):
        shares = copies.better_shares(shares)
    return copies.load(shares)


def imbalance(load: np.ndarray) -> float:
    """The busiest device over the mean."""
    return float(load.max() / load.mean()) if load.any() else 1.0
