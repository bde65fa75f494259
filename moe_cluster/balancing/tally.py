"""Counts, on one host, the token-expert pairs of its own rows, until the front-end fetches them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from moe_cluster.spec import MeshShape
from moe_cluster.wire import hosts_pb2
from moe_cluster.wire.steps import ShardResult

_MOST_HELD = 32  # results, which cost less to add up together
_MOST_SAMPLES = 64  # steps' sampled routes, of which the latest are kept


@dataclass(eq=False, slots=True)
class _Counts:
    """Of one layer, under one placement."""

    layer: int
    placement: np.ndarray
    pairs: np.ndarray  # [the mesh's data axis, slots]
    held: list[tuple[int, np.ndarray, np.ndarray]] = field(default_factory=list)  # a shard, its pairs and its sample
    samples: list[np.ndarray] = field(default_factory=list)


class Tally:
    def __init__(self, mesh: MeshShape) -> None:
        self._mesh = mesh
        self._current: dict[int, _Counts] = {}
        self._all: list[_Counts] = []

    def add(self, layer: int, placement: np.ndarray, results: Mapping[int, ShardResult]) -> None:
        if not results:
            return
        if (counts := self._current.get(layer)) is None or counts.placement is not placement:
            zeros = np.zeros((self._mesh.data, len(placement)), np.int64)
            counts = self._current[layer] = _Counts(layer, placement, zeros)
            self._all.append(counts)
        counts.held += [(shard, result.pairs, result.sampled_slots) for shard, result in results.items()]
        if len(counts.held) >= _MOST_HELD:
            self._settle(counts)

    def take(self) -> list[hosts_pb2.LayerReport]:
        """What has been added since the last call."""
        reports = []
        for counts in self._all:
            self._settle(counts)
            sample, placement = np.concatenate(counts.samples).astype("<i4"), counts.placement.astype("<i4")
            arrays = {"pairs": counts.pairs.astype("<i8"), "sampled_slots": sample, "placement": placement}
            reports.append(hosts_pb2.LayerReport(layer=counts.layer, **{k: a.tobytes() for k, a in arrays.items()}))
        self._current, self._all = {}, []
        return reports

    def _settle(self, counts: _Counts) -> None:
        if counts.held:
            shards, pairs, samples = zip(*counts.held, strict=True)
            np.add.at(counts.pairs, np.array(shards) // self._mesh.attn_dp, np.array(pairs, np.int64))
            counts.held, counts.samples = [], [*counts.samples, *samples][-_MOST_SAMPLES:]


def read_report(report: hosts_pb2.LayerReport) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """The arguments of `LoadCounter.add`."""
    placement, sample = np.frombuffer(report.placement, "<i4"), np.frombuffer(report.sampled_slots, "<i4")
    return report.layer, np.frombuffer(report.pairs, "<i8").reshape(-1, len(placement)), sample, placement
