"""Moves experts while serving: when asked, or by itself when a layer stays out of balance."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from moe_cluster.balancing.demand import Window
from moe_cluster.balancing.load import LoadCounter
from moe_cluster.balancing.planner import count_moves, holdings, plan_placement
from moe_cluster.calls import Description
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.planning.shares import device_load, imbalance
from moe_cluster.wire import moe_pb2 as pb

log = logging.getLogger(__name__)

_LEAST_GAIN = 0.01  # of the busiest device's load, for which a plan is worth applying
_LEAST_UNASKED_GAIN = 0.05
_ENOUGH_PAIRS = 1000  # on the mean device, to tell imbalance from chance


class Movable(Protocol):
    """What the rebalancer needs of a replica."""

    placements: dict[int, np.ndarray]  # by layer, where it is not the default

    async def place(self, layer: int, placement: np.ndarray) -> None:
        """Returns once it serves with this placement or, if its hosts are down, once the next ones will."""


@dataclass(frozen=True)
class RebalancePolicy:
    threshold: float | None = None  # of the busiest device over the mean; None: only when asked
    interval: float = 30  # seconds between looks
    window_tokens: int = 16384  # in a layer, after which earlier load counts half


@dataclass(frozen=True, eq=False)
class Change:
    """Of one layer's placement, as tables `[devices, slots of each]`."""

    layer: int
    before: np.ndarray
    after: np.ndarray

    def imbalances(self, counts: np.ndarray) -> tuple[float, float]:
        return imbalance(device_load(self.before, counts)), imbalance(device_load(self.after, counts))

    def report(self, counts: np.ndarray) -> pb.LayerPlan:
        before, after = self.imbalances(counts)
        arrivals = np.argwhere(holdings(self.after, len(counts)) & ~holdings(self.before, len(counts)))
        return pb.LayerPlan(
            layer=self.layer,
            pairs=round(counts.sum()),
            imbalance_before=before,
            imbalance_after=after,
            moves=[pb.Move(device=device, expert=expert) for device, expert in arrivals.tolist()],
            placement=self.after.reshape(-1).tolist(),
        )


class Rebalancer:
    """All replicas get the same placement, since clients give them the same mix of requests."""

    def __init__(
        self,
        model: Description,
        layout: ServiceLayout,
        load: LoadCounter,
        replicas: Sequence[Movable],
        policy: RebalancePolicy,
    ) -> None:
        self._layout, self._load, self._replicas, self._policy = layout, load, replicas, policy
        load.windows = {info.layer: Window(info, policy.window_tokens) for info in model.layers}
        self._busy = asyncio.Lock()
        self._moving: asyncio.Task[None] | None = None
        self._seen = {layer: load.expert_load(layer) for layer in load.windows}  # at the last look
        self._on_trial: dict[int, Change] = {}

    async def rebalance(self, dry_run: bool) -> pb.RebalanceReply:
        """If its caller leaves, it stops after the layer that it is moving."""
        async with self._turn():
            await self._load.catch_up()
            started, layers = time.monotonic(), []
            for layer in self._load.windows:
                change, counts = await self._plan(layer)
                layers.append(change.report(counts))
                if not dry_run:
                    await self._apply(change)
        mesh, devices = str(self._layout.mesh), self._layout.expert_shards
        return pb.RebalanceReply(layers=layers, mesh=mesh, devices=devices, seconds=time.monotonic() - started)

    async def watch(self) -> None:
        """Runs until it is cancelled, if the policy has a threshold."""
        while self._policy.threshold is not None:
            await asyncio.sleep(self._policy.interval)
            await self._load.catch_up()
            for layer in self._load.windows:
                try:
                    await self.look_at(layer, self._policy.threshold)
                except Exception:
                    log.exception("layer %d could not be rebalanced", layer)

    async def look_at(self, layer: int, threshold: float) -> None:
        """One look makes a plan, and the next applies it only if it would have helped the tokens in between.

        So neither chance, nor a burst, nor traffic that alternates makes experts move to and fro.
        """
        async with self._turn():
            total, current = self._load.expert_load(layer), self._current(layer)
            fresh = total - self._seen[layer]
            if fresh.sum() < _ENOUGH_PAIRS * len(current):
                return
            self._seen[layer], change = total, self._on_trial.pop(layer, None)
            if imbalance(device_load(current, fresh)) <= threshold:
                return
            if change:
                before, after = change.imbalances(fresh)
                if after <= before * (1 - min(_LEAST_UNASKED_GAIN, (threshold - 1) / 2)):
                    return await self._apply(change)
            self._on_trial[layer], _ = await self._plan(layer)

    def _current(self, layer: int) -> np.ndarray:
        return self._placement(self._replicas[0], layer).reshape(self._layout.expert_shards, -1)

    def _placement(self, replica: Movable, layer: int) -> np.ndarray:
        return replica.placements.get(layer, self._layout.placements[layer])

    async def _plan(self, layer: int) -> tuple[Change, np.ndarray]:
        current, demand = self._current(layer), self._load.demand(layer)
        change = Change(layer, current, await asyncio.to_thread(plan_placement, current, demand))
        before, after = change.imbalances(demand.counts)
        return change if after <= before * (1 - _LEAST_GAIN) else Change(layer, current, current), demand.counts

    @asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """A plan must start from where the experts really are, even if the last mover's caller has left."""
        async with self._busy:
            if self._moving:
                await asyncio.wait([self._moving])
            yield

    async def _apply(self, change: Change) -> None:
        self._moving = asyncio.create_task(self._move(change))
        await asyncio.shield(self._moving)

    async def _move(self, change: Change) -> None:
        layer, placement = change.layer, change.after.reshape(-1)
        behind = [r for r in self._replicas if not np.array_equal(self._placement(r, layer), placement)]
        outcomes = await asyncio.gather(*(r.place(layer, placement) for r in behind), return_exceptions=True)
        self._on_trial.pop(layer, None)
        if failures := [outcome for outcome in outcomes if outcome is not None]:
            raise failures[0]
        self._seen[layer] = self._load.expert_load(layer)
        self._load.forget_devices(layer)
        if behind:
            log.info("layer %d: moved %d experts", layer, count_moves(change.before, change.after))
