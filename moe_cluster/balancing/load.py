"""Counts token-expert pairs, for `status` and for rebalancing."""

from collections.abc import Awaitable, Callable

import numpy as np

from moe_cluster.balancing.demand import Window
from moe_cluster.balancing.planner import Demand
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.planning.slots import EMPTY
from moe_cluster.wire import moe_pb2 as pb


class LoadCounter:
    def __init__(self, layout: ServiceLayout, collect: Callable[[], Awaitable[object]] | None = None) -> None:
        """`collect` has the hosts' latest counts added."""
        self.windows: dict[int, Window] = {}  # by layer, if someone wants them kept
        self._layout, self._collect = layout, collect
        self._experts = {layer: np.zeros(p.max() + 1, np.int64) for layer, p in layout.placements.items()}
        self._slots = {layer: np.zeros((layout.mesh.data, len(p)), np.int64) for layer, p in layout.placements.items()}

    async def catch_up(self) -> None:
        if self._collect:
            await self._collect()

    def add(self, layer: int, pairs: np.ndarray, sampled_slots: np.ndarray, placement: np.ndarray) -> None:
        """`pairs` is `[shards, slots]`. The shards at one place on the mesh's data axis may come added up."""
        total = self._experts[layer]
        counts = np.bincount(placement - EMPTY, pairs.sum(axis=0), len(total) + 1)[1:].astype(np.int64)
        self._slots[layer] += pairs.reshape(self._layout.mesh.data, -1, len(placement)).sum(axis=1)
        total += counts
        if window := self.windows.get(layer):
            window.add(counts, np.where(sampled_slots < 0, EMPTY, placement[sampled_slots]))

    def expert_load(self, layer: int) -> np.ndarray:
        """Since the service started."""
        return self._experts[layer].copy()

    def demand(self, layer: int) -> Demand:
        return self.windows[layer].demand()

    def forget_devices(self, layer: int) -> None:
        self._slots[layer][:] = 0

    def status(self) -> list[pb.LayerLoad]:
        mesh, expert_shards, layers = self._layout.mesh, self._layout.expert_shards, []
        for layer, pairs in self._slots.items():
            experts = self.expert_load(layer)
            devices = pairs.reshape(mesh.data, expert_shards, -1).sum(axis=2)
            devices = devices.repeat(mesh.devices // devices.size)  # Devices that split a width each count its pairs.
            layers.append(pb.LayerLoad(layer=layer, expert_load=experts.tolist(), device_load=devices.tolist()))
        return layers
