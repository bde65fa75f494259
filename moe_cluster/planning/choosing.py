"""Finds the cheapest slice that meets a latency and a throughput, with its mesh and the size of its steps."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypedDict

from moe_cluster.planning.capacity import Question, layouts
from moe_cluster.planning.chips import Slice
from moe_cluster.planning.feeding import feed

MOST_CHIPS = 256  # The hosts' costs have been measured up to their 64.
LARGEST_STEP = 16384  # tokens, unless the user names one


@dataclass(frozen=True)
class Needs:
    added_seconds: float = math.inf  # to each token, at most, while the slice is busy
    tokens_per_second: float = 0

    def are_met_by(self, setup: "Setup") -> bool:
        return setup["added_seconds"] <= self.added_seconds and setup["tokens_per_second"] >= self.tokens_per_second


class Setup(TypedDict):
    """One way to run a slice, and what engines get from it when its steps are full."""

    tpu: str
    chips: int
    mesh: str
    max_batch_tokens: int
    tokens_per_second: float
    added_seconds: float
    price_per_hour: float | None


class Choice(TypedDict):
    """What `plan --json` prints when it is given a latency or a throughput."""

    cheapest: Setup | None  # by price among the chips that have one, and with no prices by the number of chips
    by_chip: dict[str, Setup | None]  # the smallest slice of each that will do
    lowest_latency: Setup | None  # If none will do: the nearest to each need, among those that were tried.
    highest_throughput: Setup | None  # within the latency


def choose(question: Question, needs: Needs, slices: Iterable[Slice]) -> Choice:
    """`slices` go from the smallest up, for each chip."""
    by_chip: dict[str, Setup | None] = {}
    tried: list[Setup] = []
    for slice in slices:
        if by_chip.get(slice.chip.name) is None:
            setups = list(_setups(question, slice))
            tried += setups
            by_chip[slice.chip.name] = _best(filter(needs.are_met_by, setups), needs)
    found = [setup for setup in by_chip.values() if setup]
    if found:
        return Choice(cheapest=min(found, key=_cost), by_chip=by_chip, lowest_latency=None, highest_throughput=None)
    in_time = [setup for setup in tried if setup["added_seconds"] <= needs.added_seconds]
    return Choice(
        cheapest=None,
        by_chip=by_chip,
        lowest_latency=min(tried, key=lambda setup: setup["added_seconds"], default=None),
        highest_throughput=max(in_time, key=lambda setup: setup["tokens_per_second"], default=None),
    )


def _setups(question: Question, slice: Slice) -> Iterator[Setup]:
    price = question.prices.get(slice.chip.name)
    for layout in layouts(question, slice):
        for count, step in enumerate(layout.buckets, start=1):
            if replace(layout, buckets=layout.buckets[:count]).fits:
                fed = feed(layout.deployment, layout.buckets[:count], len(question.specs), question.engines)
                yield Setup(
                    tpu=str(slice),
                    chips=slice.chips,
                    mesh=str(layout.deployment.mesh),
                    max_batch_tokens=step["tokens"],
                    tokens_per_second=fed["tokens_per_second"],
                    added_seconds=fed["added_seconds_full"],
                    price_per_hour=None if price is None else price * slice.chips,
                )


def _best(setups: Iterable[Setup], needs: Needs) -> Setup | None:
    """They all cost the same. With a throughput to meet it is the quickest, and otherwise the one that carries most."""
    if needs.tokens_per_second:
        return min(setups, key=lambda setup: setup["added_seconds"], default=None)
    return max(setups, key=lambda setup: setup["tokens_per_second"], default=None)


def _cost(setup: Setup) -> tuple[float, int, float]:
    price = setup["price_per_hour"]
    return math.inf if price is None else price, setup["chips"], setup["added_seconds"]
