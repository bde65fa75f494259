"""The real queue and scheduler on a simulated clock. `python -m benchmarks.service.simulation`

It prints engines' tokens a second with convoys, over the same in order of arrival.
"""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.timing import print_table
from moe_cluster.calls import Call
from moe_cluster.serving.host.backlog import Kind
from moe_cluster.serving.host.queue import FairQueue
from moe_cluster.serving.host.scheduler import Scheduler
from moe_cluster.serving.jobs import Job
from moe_cluster.wire.direct import Envelope

Cost = Callable[[int], float]  # seconds of a step, by its rows
COSTS: dict[str, Cost] = {
    "0.6 + 0.2n ms, as granite on a CPU": lambda rows: 6e-4 + 2e-4 * rows,
    "0.5 + 0.005n ms, as on a slice": lambda rows: 5e-4 + 5e-6 * rows,
}
ENGINES, ATTENTION_SECONDS = (1, 2, 4, 8, 16, 32, 64), (3e-4, 1e-3, 3e-3)


class Simulation:
    def __init__(self, layers: Sequence[int], cost: Cost, convoys: bool, full_rows: int = 2048) -> None:
        self.now, self.steps, self.held_seconds = 0.0, 0, 0.0
        self.queue, self._scheduler = FairQueue(0, 1, merge=True), Scheduler(layers, full_rows, convoys)
        self._cost, self._full_rows = cost, full_rows
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    def at(self, when: float, happen: Callable[[], object]) -> None:
        heapq.heappush(self._events, (when, next(self._order), happen))

    def send(self, client: int, layer: int, tokens: int, answered: Callable[[], Any]) -> Job:
        call = Call(layer, "router", (np.empty((tokens, 0), np.float32),))
        self.queue.add(job := Job(0, call, Envelope(layer, client=client), 0, math.inf, lambda *_: answered()))
        return job

    def run(self, seconds: float) -> None:
        while self.now < seconds:
            self._advance(self.now)
            next_event = self._events[0][0] if self._events else seconds
            if not (backlog := self.queue.backlog()):
                self.now = next_event
            elif isinstance(chosen := self._scheduler.choose(backlog, self.steps + 1, self.now), Kind):
                self._scheduler.started(chosen, backlog, self.now)
                self._step(chosen)
            else:
                self.held_seconds += min(chosen, next_event) - self.now
                self.now = min(chosen, next_event)

    def _step(self, kind: Kind) -> None:
        self.steps += 1
        pieces = self.queue.take(kind, self._full_rows, self.steps)
        self._advance(self.now + self._cost(sum(stop - start for _, start, stop in pieces)))
        self._scheduler.finished(self.now)
        for entry, _, stop in pieces:
            if stop == entry.job.call.tokens:
                entry.job.finish(entry.job, None)  # type: ignore[arg-type]

    def _advance(self, until: float) -> None:
        while self._events and self._events[0][0] <= until:
            self.now, _, happen = heapq.heappop(self._events)
            happen()
        self.now = until


class Engines:
    """Each walks the layers from a random place, a token at a time, with attention that varies by 20%."""

    def __init__(self, simulation: Simulation, count: int, attention: float, layers: int = 24, seed: int = 0) -> None:
        self.calls = [0] * count
        self.stalled: set[int] = set()  # These send nothing more.
        self._simulation, self._attention, self._layers, self._rng = simulation, attention, layers, random.Random(seed)
        for engine in range(count):
            self._attend(engine, self._rng.randrange(layers))

    def _attend(self, engine: int, layer: int) -> None:
        def answered() -> None:
            self.calls[engine] += 1
            self._attend(engine, (layer + 1) % self._layers)

        simulation = self._simulation
        if engine not in self.stalled:
            when = simulation.now + self._attention * self._rng.uniform(0.8, 1.2)
            simulation.at(when, lambda: simulation.send(engine, layer, 1, answered))


def rates(cost: Cost, engines: int, attention: float, convoys: bool, seconds: float = 4) -> tuple[float, float]:
    """Calls a second, and calls in a step."""
    simulation = Simulation(range(24), cost, convoys)
    calls = Engines(simulation, engines, attention).calls
    simulation.run(seconds)
    return sum(calls) / simulation.now, sum(calls) / simulation.steps


def main() -> None:
    table = []
    for (name, cost), attention in itertools.product(COSTS.items(), ATTENTION_SECONDS):
        pairs = [[rates(cost, engines, attention, convoys)[0] for convoys in (True, False)] for engines in ENGINES]
        table.append([name, f"{1e3 * attention:g}", *(f"{on / off:.2f}" for on, off in pairs)])
    print_table(["Step cost for n rows", "Attention, ms", *(f"{n} engines" for n in ENGINES)], table)


if __name__ == "__main__":
    main()
