"""How fast engines can feed a slice, when their rows enter at every host. Every figure is an estimate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypedDict

from moe_cluster.arrays import SCALE_BYTES
from moe_cluster.planning.cost import Deployment
from moe_cluster.planning.host_costs import MEASURED, HostCosts
from moe_cluster.planning.parts import count_parts
from moe_cluster.planning.sizing import Bucket, row_bytes


@dataclass(frozen=True)
class Engines:
    """The engines that share the slice. Each sends one request for each layer, with a row for each of its streams."""

    batch: int = 64
    round_trip_seconds: float = 0.2e-3  # of the network alone, between an engine and a host
    rows: Literal["plain", "fp8", "tls"] = "plain"


class StepTimes(NamedTuple):
    """Seconds that one step of one layer spends in each. Different steps can be in different stages at once."""

    chips: float
    network: float  # on the busiest host's NIC, one way
    hosts: float  # on rank 0's processors, the sequencer included
    sequencer: float


class Feeding(TypedDict):
    """Through all layers."""

    tokens_per_second: float
    share: float  # of what the chips could take
    bound: str  # the slowest of the `StepTimes`
    stage_tokens_per_second: dict[str, float]
    engines: int  # that keep it this busy, if their own layers took no time
    added_seconds_alone: float  # to each token that an engine generates, on an idle slice
    added_seconds_full: float
    chip_hours_per_million: float


def feed(
    deployment: Deployment, buckets: Sequence[Bucket], layers: int, engines: Engines, costs: HostCosts = MEASURED
) -> Feeding:
    largest = buckets[-1]["tokens"]
    full, full_latency = stages(deployment, buckets, engines, costs, is_full=True)
    rates = {name: largest / (seconds * layers) for name, seconds in full._asdict().items()}
    bound = min(rates, key=rates.__getitem__)

    # A batch that is larger than a step takes several, which follow each other through the stages.
    steps = math.ceil(engines.batch / largest)
    alone, alone_latency = stages(deployment, buckets, engines, costs, is_full=False)
    alone_seconds = layers * (engines.round_trip_seconds + alone_latency + (steps - 1) * max(alone))
    full_seconds = layers * (engines.round_trip_seconds + full_latency + (steps - 1) * max(full))
    return {
        "tokens_per_second": rates[bound],
        "share": rates[bound] / rates["chips"],
        "bound": bound,
        "stage_tokens_per_second": rates,
        "engines": math.ceil(rates[bound] * full_seconds / engines.batch),  # by Little's law
        "added_seconds_alone": alone_seconds,
        "added_seconds_full": full_seconds,
        "chip_hours_per_million": deployment.slice.chips * 1e6 / (3600 * rates[bound]),
    }


def stages(
    deployment: Deployment, buckets: Sequence[Bucket], engines: Engines, costs: HostCosts, is_full: bool
) -> tuple[StepTimes, float]:
    """Of a full step, or of one with a single engine's rows; and the time that a request takes through them all."""
    spec, slice = deployment.spec, deployment.slice
    room = math.ceil(buckets[-1]["tokens"] / slice.hosts)
    row = (spec.hidden + SCALE_BYTES if engines.rows == "fp8" else row_bytes(spec)) + 8 * spec.routing.top_k
    parts = count_parts(engines.batch, engines.batch * row, room, slice.hosts, slice.hosts)
    request_rows = min(room, math.ceil(engines.batch / parts))
    rows = room if is_full else request_rows  # on the busiest host, whose shards set the bucket
    tokens = min(rows * slice.hosts, buckets[-1]["tokens"])

    serial, total = getattr(costs, engines.rows)
    load = math.ceil(rows / request_rows), rows * row
    sequencer = costs.sequencer_seconds(slice.hosts)
    times = StepTimes(
        chips=next(bucket["estimated_seconds"] for bucket in buckets if bucket["tokens"] >= tokens),
        network=rows * row * 8 / (slice.machine.gbps * 1e9),
        hosts=max(serial.of(*load) + sequencer, total.of(*load) / (slice.machine.vcpus // 2)),
        sequencer=max(sequencer, 1e-6),  # A lone host has none, and its rate must still be a number.
    )
    # A request also waits for the work on its own bytes, which is done beside that of the others.
    beside = max(0, total.of(1, request_rows * row) - serial.of(1, request_rows * row))
    return times, times.chips + 2 * times.network + times.hosts + beside
