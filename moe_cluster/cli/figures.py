"""The figures that `status` and its live view share, as text. One that is unknown reads "-", never 0."""

from typing import Final

import numpy as np

from moe_cluster.monitoring.windows import growth, quantile
from moe_cluster.wire.moe_pb2_dicts import HistogramDict, HostDict, TrafficDict

UNKNOWN = "-"
_HISTOGRAMS: Final = ("queue_seconds", "step_seconds", "total_seconds")


def over_mean(load: np.ndarray) -> str:
    return f"{load.max() / load.mean():.2f}" if load.any() else UNKNOWN


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.2f} ms"


def host_step_time(host: HostDict, earlier: HostDict | None) -> str:
    before = [earlier["steps"], earlier["step_seconds"]] if earlier else None
    steps, seconds = growth([host["steps"], host["step_seconds"]], before)
    return milliseconds(seconds / steps) if steps else UNKNOWN


def host_memory(host: HostDict) -> str:
    if not host["memory_used"]:
        return UNKNOWN
    return " of ".join(f"{size / 2**30:,.1f}" for size in (host["memory_used"], host["memory_limit"]) if size) + " GiB"


def latency_lines(traffic: TrafficDict, earlier: TrafficDict | None) -> list[str]:
    return [
        f"{key.removesuffix('_seconds') + ':':6} {_latency(traffic[key], earlier[key] if earlier else None)}"
        for key in _HISTOGRAMS
    ]


def _latency(histogram: HistogramDict, earlier: HistogramDict | None) -> str:
    grown = growth([histogram["sum"], *histogram["counts"]], [earlier["sum"], *earlier["counts"]] if earlier else None)
    total, counts, bounds = grown[0], grown[1:], histogram["bounds"]
    if not counts.any():
        return UNKNOWN

    def percentile(rank: int) -> str:
        bound = quantile(rank / 100, bounds, counts)
        return f"p{rank} < {milliseconds(bound)}" if bound in bounds else f"p{rank} > {milliseconds(bounds[-1])}"

    return f"mean {milliseconds(total / counts.sum())}, {percentile(50)}, {percentile(99)}"
