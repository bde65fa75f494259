"""How fast engines can feed a slice, when their rows enter at every host. Every figure is an estimate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from moe_cluster.planning.cost import Deployment
from moe_cluster.planning.host_path import MEASURED, HostPath
from moe_cluster.planning.sizing import Bucket, row_bytes


@dataclass(frozen=True)
class Engines:
    """The engines that share the slice. Each sends one request for each layer, with a row for each of its streams."""

    batch: int = 64
    round_trip_seconds: float = 0.2e-3  # of the network alone, between an engine and a host
    fp8_rows: bool = False


class StepTimes(NamedTuple):
    """Seconds that one step of one layer spends in each. Different steps can be in different stages at once."""

    chips: float
    network: float  # on the busiest host's NIC, one way
    hosts: float  # on the busiest host's processor
    sequencer: float

    @property
    def latency(self) -> float:
        return sum(self) + self.network  # The answer crosses the NIC too.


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
    deployment: Deployment, buckets: Sequence[Bucket], layers: int, engines: Engines, path: HostPath = MEASURED
) -> Feeding:
    largest = buckets[-1]["tokens"]
    full = stages(deployment, buckets, largest, engines, path)
    rates = {name: largest / (seconds * layers) for name, seconds in full._asdict().items()}
    bound = min(rates, key=rates.__getitem__)

    # A batch that is larger than a step takes several, which follow each other through the stages.
    steps = math.ceil(engines.batch / largest)
    alone = stages(deployment, buckets, min(engines.batch, largest), engines, path)
    alone_seconds, full_seconds = (
        layers * (engines.round_trip_seconds + step.latency + (steps - 1) * max(step)) for step in (alone, full)
    )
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
    deployment: Deployment, buckets: Sequence[Bucket], tokens: int, engines: Engines, path: HostPath
) -> StepTimes:
    """Of a step of `tokens`. A request goes to one host, unless it is more than that host's share of a step."""
    spec, slice = deployment.spec, deployment.slice
    room = math.ceil(buckets[-1]["tokens"] / slice.hosts)
    rows = min(tokens, room)  # on the busiest host
    row = (spec.hidden + 4 if engines.fp8_rows else row_bytes(spec)) + 8 * spec.routing.top_k
    for_each_row = row / path.bytes_per_second + engines.fp8_rows * spec.hidden * path.fp8_value_seconds
    return StepTimes(
        chips=next(bucket["estimated_seconds"] for bucket in buckets if bucket["tokens"] >= tokens),
        network=rows * row * 8 / (slice.machine.gbps * 1e9),
        hosts=path.step_seconds + math.ceil(rows / engines.batch) * path.request_seconds + rows * for_each_row,
        sequencer=path.sequencer_seconds + slice.hosts * path.sequencer_host_seconds,
    )
