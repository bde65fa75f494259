"""The busiest process's time to sequence a step, at hosts that compute nothing. `python -m benchmarks.service.hosts`

Rank 0 runs here, and all other hosts in one more process. Every host has one new row for each device in every step.
With `--against FOLDER`, a checkout whose front-end sent every step itself runs its own benchmark in turns with this.
"""

import argparse
import asyncio
import math
import multiprocessing
import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np

from benchmarks.service.rig import rows
from benchmarks.timing import print_table
from moe_cluster.balancing.tally import Tally
from moe_cluster.calls import Call, LayerInfo
from moe_cluster.monitoring.meters import Meters
from moe_cluster.serving.jobs import Job
from moe_cluster.serving.loops import fine_loop
from moe_cluster.serving.scheduler import Scheduler
from moe_cluster.serving.sequencer import Follower, Leader, Sequencer, children_of, parent_of
from moe_cluster.serving.stepper import Devices, Resident, Stepper
from moe_cluster.spec import ExpertSpec, LayerSpec, MeshShape, Routing
from moe_cluster.transport.dialing import Door, dial
from moe_cluster.transport.listening import Listener, bind
from moe_cluster.transport.tickets import Pass
from moe_cluster.wire.direct import WHOLE, Envelope
from moe_cluster.wire.steps import HostRole, ShardResult

HOSTS, DEVICES_PER_HOST, HIDDEN, SLOTS = (2, 4, 8, 16, 32, 64), 4, 64, 256
_KEY, _STEPS, _ROUNDS = b"benchmark", 20, 2
_THEIRS = "import asyncio; from benchmarks.service import hosts; print(*asyncio.run(hosts.measure()).values())"


class Host:
    """A real stepper and sequencer, with a client that sends its next rows as soon as it has its answer."""

    def __init__(self, rank: int, hosts: int) -> None:
        shards, load = hosts * DEVICES_PER_HOST, np.zeros(SLOTS, np.int32)
        own = tuple(range(rank * DEVICES_PER_HOST, (rank + 1) * DEVICES_PER_HOST))

        def start(_: object, given: Any) -> Any:
            return {shard: ShardResult(x, load, load[:0]) for shard, (x,) in given.items()}.copy

        info = LayerInfo.of(0, LayerSpec(HIDDEN, SLOTS, Routing(8), ExpertSpec(64)))
        devices, layers = Devices(rank, HostRole(shards, own, own), start, math.inf), {0: Resident(info, load)}
        self.stepper = stepper = Stepper(devices, layers, Meters(), Tally(MeshShape(attn_dp=shards)), merge=True)
        children, buckets = len(children_of(rank, hosts)), (shards, 2048 * shards)
        self.sequencer: Sequencer = Follower(stepper, shards, children)
        if rank == 0:
            self.sequencer = Leader(stepper, shards, children, buckets, Waiter([0], 2048, hosts))
        stepper.on_arrival, stepper.on_finish = self.sequencer.changed, self.sequencer.finished
        self.listener = Listener(bind("127.0.0.1", 0), _KEY, False, lambda link, _: self.sequencer.adopt(link, list))
        self.left, self.done, self._x = math.inf, asyncio.Event(), rows(DEVICES_PER_HOST, HIDDEN)

    def send(self) -> None:
        self.stepper.add(Job(Call(0, "router", (self._x,)), Envelope(0), 0, math.inf, self._answered))

    def _answered(self, _: Job, reply: Any) -> None:
        if reply.y.tobytes() != self._x.tobytes():
            raise SystemExit("rows came back changed")
        self.left -= 1
        self.send() if self.left else self.done.set()


class Waiter(Scheduler):
    """It starts a step only once every host's news is in, which is the most news that a step can cost."""

    def __init__(self, layers: list[int], full_rows: int, hosts: int) -> None:
        super().__init__(layers, full_rows)
        self._shares = hosts * WHOLE

    def choose(self, backlog: Any, number: int, now: float) -> Any:
        super().choose(backlog, number, now)
        ((kind, waiting),) = backlog.items()
        return kind if waiting.shares == self._shares else now + 1


def be_followers(hosts: int, root: Door) -> None:
    async def follow() -> None:
        others = {rank: Host(rank, hosts) for rank in range(1, hosts)}
        for host in others.values():
            await host.listener.start()
        for rank, host in reversed(others.items()):
            await host.sequencer.complete.wait()
            parent = others[parent_of(rank)].listener.door if parent_of(rank) else root
            await dial(parent, Pass.issue(_KEY, 0), lambda link, own=host: own.sequencer.follow(link, list))  # type: ignore[misc]
            host.send()
        await asyncio.Event().wait()

    with asyncio.Runner(loop_factory=fine_loop) as runner:
        runner.run(follow())


async def measure(hosts: int) -> float:
    """Processor seconds of this process for a step."""
    await (root := Host(0, hosts)).listener.start()
    others = multiprocessing.get_context("spawn").Process(target=be_followers, args=(hosts, root.listener.door))
    others.start()
    try:
        await root.sequencer.complete.wait()
        seconds = []
        for _ in range(5):
            root.left, root.done, started = _STEPS, asyncio.Event(), time.process_time()
            root.send()
            await root.done.wait()
            seconds.append((time.process_time() - started) / _STEPS)
        return statistics.median(seconds)
    finally:
        others.kill()
        root.stepper.close()
        root.listener.close()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.service.hosts", description=__doc__)
    parser.add_argument("--against", metavar="FOLDER")
    folder, ours, theirs = parser.parse_args().against, [], []
    for _ in range(_ROUNDS):
        ours.append([asyncio.run(measure(hosts)) for hosts in HOSTS])
        if folder:
            printed = subprocess.check_output([sys.executable, "-c", _THEIRS], cwd=folder, env={"PYTHONPATH": folder})
            theirs.append(list(map(float, printed.split())))
    table = [["Rank 0, µs a step", *(f"{1e6 * s:,.0f}" for s in np.median(ours, axis=0))]]
    if theirs:
        table.append(["The other's front-end", *(f"{1e6 * s:,.0f}" for s in np.median(theirs, axis=0))])
        table.append(["Ours over that", *(f"{r:.2f}" for r in np.median(ours, axis=0) / np.median(theirs, axis=0))])
    print_table(["Hosts", *map(str, HOSTS)], table)


if __name__ == "__main__":
    main()
