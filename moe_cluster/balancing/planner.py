"""Plans a layer's placement from its recent load, starting from the placement that it has.

    count copies ▶ drop and add them ▶ swap experts while that is worth the moves ▶ keep the stayers in place

A placement here is a table, `[devices, slots of each]`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moe_cluster.planning.slots import EMPTY, has_spare_slots


class Demand(NamedTuple):
    counts: np.ndarray  # [experts]: token-expert pairs
    routes: np.ndarray  # [tokens, top_k]: the experts of a sample of tokens; -1 for none


@dataclass(frozen=True)
class Prices:
    """In units of the squared error of one device's load, as a fraction of the mean."""

    move: float = 2e-3  # of bringing an expert to a device
    together: float = 1e-2  # the reward for two experts on one device, if every token wants both
    crowding: float = 0.1  # for copies on one device: a device with none cannot shed load within a step
    loyalty: float = 1.4  # an expert keeps a copy unless another's would be this much busier


def plan_placement(current: np.ndarray, demand: Demand, prices: Prices = Prices()) -> np.ndarray:
    if not demand.counts.any():
        return current
    load = demand.counts * len(current) / demand.counts.sum()
    copies = count_copies(load, current, prices.loyalty)
    table = with_copies(current, copies, load / copies)
    costs = pair_costs(load, copies, demand.routes, prices)
    return keep_slots(refine(table, costs, prices.move * ~holdings(current, len(load))), current)


def count_moves(before: np.ndarray, after: np.ndarray) -> int:
    """Experts that a device must fetch."""
    experts = int(before.max()) + 1
    return int((holdings(after, experts) & ~holdings(before, experts)).sum())


def holdings(table: np.ndarray, num_experts: int) -> np.ndarray:
    """`[rows, experts]`: whether a row of expert ids names each expert."""
    held = np.zeros((len(table), num_experts + 1), bool)
    held[np.arange(len(table))[:, None], table] = True
    return held[:, :EMPTY]


def count_copies(load: np.ndarray, current: np.ndarray, loyalty: float) -> np.ndarray:
    """Each free slot goes to the expert whose copies are the busiest."""
    devices, now = len(current), holdings(current, len(load)).sum(axis=0)
    copies = np.ones(len(load), int)
    for _ in range(current.size - len(load) if has_spare_slots(len(load), devices, current.size) else 0):
        claims = load / copies * np.where(copies < now, loyalty, 1) * (copies < devices)
        if not claims.any():
            break
        copies[claims.argmax()] += 1
    return copies


def with_copies(current: np.ndarray, copies: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Surplus copies leave the busiest devices, and missing ones go to the idlest, heaviest first."""
    table, weight = current.copy(), np.append(weight, 0)
    missing = copies - holdings(table, len(copies)).sum(axis=0)

    def extreme(sign: int, eligible: np.ndarray) -> int:
        return int(np.where(eligible, sign * weight[table].sum(axis=1), -np.inf).argmax())

    for expert in np.repeat(np.arange(len(copies)), np.maximum(-missing, 0)):
        row = table[extreme(+1, (table == expert).any(axis=1))]
        row[row == expert] = EMPTY
    for expert in sorted(np.repeat(np.arange(len(copies)), np.maximum(missing, 0)), key=lambda e: -weight[e]):
        lacks, has_room = ~(table == expert).any(axis=1), (table == EMPTY).any(axis=1)
        if not (lacks & has_room).any():  # a full device holds some expert that one with room does not
            full, roomy = table[extreme(-1, lacks)], table[extreme(-1, has_room)]
            leaving = np.isin(full, roomy).argmin()
            roomy[(roomy == EMPTY).argmax()], full[leaving] = full[leaving], EMPTY
        row = table[extreme(-1, lacks & (table == EMPTY).any(axis=1))]
        row[(row == EMPTY).argmax()] = expert
    return table


def pair_costs(load: np.ndarray, copies: np.ndarray, routes: np.ndarray, prices: Prices) -> np.ndarray:
    """`[experts, experts]`. A device costs the sum over all pairs of its experts: its load squared, and the prices."""
    wanted = holdings(routes, len(load)).astype(np.float32)
    both = wanted.T @ wanted / max(len(routes), 1)
    np.fill_diagonal(both, 0)
    movable = load * (copies > 1)
    costs = np.outer(load, load) + prices.crowding * np.outer(movable, movable) - prices.together / 2 * both
    return costs / np.outer(copies, copies)


def refine(table: np.ndarray, costs: np.ndarray, fees: np.ndarray) -> np.ndarray:
    """Makes the best swap of two slots until none helps. `fees[device, expert]` is charged for holding it there."""
    costs, fees = np.pad(costs, (0, 1)), np.pad(fees, ((0, 0), (0, 1)))  # for EMPTY, the last index
    table = table.copy()
    experts, device = table.reshape(-1), np.arange(len(table)).repeat(table.shape[1])
    for _ in range(4 * table.size):
        marginal = 2 * costs[table].sum(axis=1) + fees
        held = np.pad(holdings(table, len(costs) - 1), ((0, 0), (0, 1)))
        pairs = costs[np.ix_(experts, experts)]
        # [i, j]: the change on slot i's device, if it takes slot j's expert instead of its own.
        change = np.where(held, np.inf, marginal)[np.ix_(device, experts)] - marginal[device, experts][:, None]
        change += pairs.diagonal() + pairs.diagonal()[:, None] - 2 * pairs
        change = change + change.T
        best = list(np.unravel_index(change.argmin(), change.shape))
        if change[best[0], best[1]] > -1e-9:
            break
        experts[best] = experts[best[::-1]]
    return table


def keep_slots(table: np.ndarray, current: np.ndarray) -> np.ndarray:
    """The same devices' experts, with those that stay in the slots that they had."""
    kept = np.full_like(current, EMPTY)
    for row, new, old in zip(kept, table, current, strict=True):
        stays, arrivals = np.isin(old, new) & (old != EMPTY), np.setdiff1d(new[new != EMPTY], old)
        row[stays] = old[stays]
        row[np.flatnonzero(~stays)[: len(arrivals)]] = arrivals
    return kept
