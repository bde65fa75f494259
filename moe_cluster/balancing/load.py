"""Counts token-expert pairs, for `status` and for rebalancing."""

import numpy as np

from moe_cluster.balancing.demand import Window
from moe_cluster.balancing.planner import Demand
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.planning.slots import EMPTY
from moe_cluster.wire import moe_pb2 as pb

_MOST_HELD = 32  # steps of a layer


class LoadCounter:
    def __init__(self, layout: ServiceLayout) -> None:
        self.windows: dict[int, Window] = {}  # by layer, if someone wants them kept
        self._layout = layout
        self._experts = {layer: np.zeros(p.max() + 1, np.int64) for layer, p in layout.placements.items()}
        shards = layout.mesh.token_shards
        self._slots = {layer: np.zeros((shards, len(p)), np.int64) for layer, p in layout.placements.items()}
        # Small steps that have yet to be counted, with the placement that they ran under.
        self._held: dict[int, tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]] = {}

    def add_later(self, layer: int, pairs: np.ndarray, sampled_slots: np.ndarray, placement: np.ndarray) -> None:
        """For small steps, which cost as much to count one by one as to compute. Readers see them at once."""
        if (held := self._held.get(layer)) is None or held[0] is not placement or len(held[1]) >= _MOST_HELD:
            self._settle(layer)
            held = self._held[layer] = placement, []
        held[1].append((pairs.copy(), sampled_slots.copy()))  # A view would keep its step's rows alive.

    def add(self, layer: int, pairs: np.ndarray, sampled_slots: np.ndarray, placement: np.ndarray) -> None:
        """`pairs` is `[shards, slots]`."""
        total = self._experts[layer]
        counts = np.bincount(placement - EMPTY, pairs.sum(axis=0), len(total) + 1)[1:].astype(np.int64)
        self._slots[layer] += pairs
        total += counts
        if window := self.windows.get(layer):
            window.add(counts, np.where(sampled_slots < 0, EMPTY, placement[sampled_slots]))

    def expert_load(self, layer: int) -> np.ndarray:
        """Since the service started."""
        self._settle(layer)
        return self._experts[layer].copy()

    def demand(self, layer: int) -> Demand:
        self._settle(layer)
        return self.windows[layer].demand()

    def forget_devices(self, layer: int) -> None:
        self._settle(layer)
        self._slots[layer][:] = 0

    def status(self) -> list[pb.LayerLoad]:
        mesh, expert_shards, layers = self._layout.mesh, self._layout.expert_shards, []
        for layer, pairs in self._slots.items():
            experts = self.expert_load(layer)
            devices = pairs.reshape(mesh.data, mesh.attn_dp, expert_shards, -1).sum(axis=(1, 3))
            devices = devices.repeat(mesh.devices // devices.size)  # Devices that split a width each count its pairs.
            layers.append(pb.LayerLoad(layer=layer, expert_load=experts.tolist(), device_load=devices.tolist()))
        return layers

    def _settle(self, layer: int) -> None:
        if layer in self._held:
            placement, steps = self._held.pop(layer)
            pairs, samples = zip(*steps, strict=True)
            self.add(layer, np.sum(pairs, axis=0), np.concatenate(samples), placement)
