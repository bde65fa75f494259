"""From a service's status to its metric series. A figure that is missing gives no series, never a zero.

No label names an expert, a process or a generation, so the number of series is fixed by the model and the mesh.
Only an update begins a new one.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from moe_cluster.monitoring.windows import recent_loads
from moe_cluster.wire.moe_pb2_dicts import ReplicaDict, StatusReplyDict, TrafficDict

BUSIEST_EXPERTS = 4  # of each layer
# These start at zero: a rate cannot see the count with which a series first appears.
CODES = ("OK", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "INTERNAL")

_HISTOGRAMS: dict[Literal["queue_seconds", "step_seconds", "total_seconds"], tuple[str, str]] = {
    "queue_seconds": ("queue_seconds", "From a request's arrival to its first step"),
    "step_seconds": ("step_seconds", "A step, on the first host"),
    "total_seconds": ("request_seconds", "From a request's arrival to its answer"),
}
_TRAFFIC = {
    "steps": ("steps_total", "Steps run"),
    "tokens": ("tokens_total", "Tokens computed, once for each layer"),
    "padding_tokens": ("padding_tokens_total", "Rows that filled steps up to their buckets"),
    "rerun_steps": ("rerun_steps_total", "Requests that were sent again, having lost their hosts"),
    "relayed_tokens": ("relayed_tokens_total", "Tokens that came through the front-end, and not straight to a host"),
    "queued_tokens": ("queued_tokens", "Tokens waiting for a step"),
    "queued_bytes": ("queued_bytes", "Bytes of requests and unread replies"),
}
_REPLICA = {
    "restarts": ("replica_restarts_total", "Gangs lost after they had been ready"),
    "generation": ("replica_generation", "The number of the present gang"),
}
_HOST = {
    "steps": ("host_steps_total", "Steps that a host ran"),
    "step_seconds": ("host_step_seconds_total", "Its time in them, the wait for its peers included"),
    "compiles": ("host_compiles_total", "Programs that it compiled or fetched from the cache"),
}
_HOST_MEMORY = {
    "memory_used": ("host_memory_used_bytes", "On a host's fullest device"),
    "memory_limit": ("host_memory_limit_bytes", "What that device can hold"),
}


class Sample(NamedTuple):
    name: str
    help: str
    labels: dict[str, str]
    value: float


def samples(status: StatusReplyDict, earlier: StatusReplyDict | None = None) -> Iterator[Sample]:
    """Load ratios cover the time since `earlier`."""
    parts = (
        _traffic(status["traffic"]),
        *(_replica(replica, {"replica": str(number)}) for number, replica in enumerate(status["replicas"])),
        _loads(status, earlier),
        _weights(status),
    )
    for name, help, labels, value in itertools.chain(*parts):
        yield Sample(f"moe_{name}", help, {"model": status["model"]} | labels, float(value))


def _fields(source: Mapping[str, Any], names: dict[str, tuple[str, str]], labels: dict[str, str]) -> Iterator[Sample]:
    return (Sample(*names[field], labels, source[field]) for field in names)


def _traffic(traffic: TrafficDict) -> Iterator[Sample]:
    yield from _fields(traffic, _TRAFFIC, {})
    counts = dict.fromkeys(CODES, 0) | {outcome["code"]: outcome["count"] for outcome in traffic["outcomes"]}
    for code, count in counts.items():
        yield Sample("requests_total", "Forward requests, by gRPC status", {"code": code}, count)
    for field, (name, help) in _HISTOGRAMS.items():
        if (histogram := traffic[field])["counts"]:
            bounds = [*(f"{bound:g}" for bound in histogram["bounds"]), "+Inf"]
            for bound, count in zip(bounds, itertools.accumulate(histogram["counts"]), strict=True):
                yield Sample(f"{name}_bucket", help, {"le": bound}, count)
            yield Sample(f"{name}_count", help, {}, sum(histogram["counts"]))
            yield Sample(f"{name}_sum", help, {}, histogram["sum"])


def _weights(status: StatusReplyDict) -> Iterator[Sample]:
    if status["model_digest"]:
        labels = {"digest": status["model_digest"], "source": status["source"], "adapter": status["adapter"]}
        yield Sample("weights_info", "1, with the weights that are served as its labels", labels, 1)
    for outcome, count in (("committed", status["committed_updates"]), ("failed", status["failed_updates"])):
        yield Sample("updates_total", "Updates of the weights, by their outcome", {"outcome": outcome}, count)


def _replica(replica: ReplicaDict, labels: dict[str, str]) -> Iterator[Sample]:
    ready = replica["state"] == "ready"
    yield Sample("replica_ready", "1 while a replica serves", labels, ready)
    yield from _fields(replica, _REPLICA, labels)
    if not ready:  # its hosts are gone, or are still compiling
        return
    if buckets := [path["bucket"] for path in replica["paths"]]:
        yield Sample("max_batch_tokens", "The largest bucket", labels, max(buckets))
    for host in replica["hosts"]:
        ours = labels | {"rank": str(host["rank"])}
        yield from _fields(host, _HOST, ours)
        yield from (sample for sample in _fields(host, _HOST_MEMORY, ours) if sample.value)  # 0 is "unknown"


def _loads(status: StatusReplyDict, earlier: StatusReplyDict | None) -> Iterator[Sample]:
    by_device = []
    for layer, (_, experts, devices) in zip(status["layers"], recent_loads(status, earlier), strict=True):
        labels = {"layer": str(layer["layer"])}
        yield Sample("layer_pairs_total", "Token-expert pairs computed", labels, sum(layer["expert_load"]))
        if experts.any():
            mean = experts.mean()
            for place, expert in enumerate(np.argsort(-experts, kind="stable")[:BUSIEST_EXPERTS], 1):
                ours = labels | {"place": str(place)}
                yield Sample("busy_expert_id", "A layer's busiest experts, lately", ours, expert)
                yield Sample("busy_expert_load_ratio", "Their load over the mean", ours, experts[expert] / mean)
        if devices.any():
            by_device.append(devices)
            ratio = devices.max() / devices.mean()
            yield Sample("layer_imbalance_ratio", "A layer's busiest device over the mean, lately", labels, ratio)
    if by_device:
        total = np.sum(by_device, axis=0)
        for device, ratio in enumerate(total / total.mean()):
            yield Sample("device_load_ratio", "A device's load over the mean, lately", {"device": str(device)}, ratio)
