"""One front-end's part in the commit of new weights. `wire/commits.py` has the order of the steps."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from moe_cluster.checkpoint import Model
from moe_cluster.errors import UnavailableError
from moe_cluster.serving.frontend.fleet import Fleet
from moe_cluster.serving.frontend.replica import Replica
from moe_cluster.serving.ingress import Ingress
from moe_cluster.wire import hosts_pb2, passes
from moe_cluster.wire import moe_pb2 as pb

_ANSWER_SECONDS = 5.0  # Hosts that take longer are restarted, since all other replicas wait with them.


class Commit:
    def __init__(self, fleet: Fleet, ingress: Ingress, version: Model, adopt: Callable[[Model], None]) -> None:
        self.is_decided = False  # The new weights will be served, whatever becomes of the caller.
        self.pause_seconds = 0.0
        self._fleet = fleet
        self._ingress = ingress
        self._version = version
        self._adopt = adopt
        self._held_at: float | None = None

    async def hold(self) -> pb.Passes:
        seen = await self._hold(hosts_pb2.HOLD_NEW_PASSES)
        # Lost hosts cannot say which passes they have answered, so those get their time to show themselves again.
        seen.busy |= time.monotonic() - self._fleet.lost_at < passes.GAP_SECONDS
        return seen

    async def swap(self) -> None:
        if self.is_decided:
            return
        self.is_decided = True
        while True:  # until no call is in a step, and no replica has become ready since the order
            ordered = set(self._fleet.links)
            if not (await self._hold(hosts_pb2.HOLD_ALL)).busy and ordered.issuperset(self._fleet.links):
                break
            await asyncio.sleep(1e-3)
        self._adopt(self._version)
        await asyncio.gather(*(replica.commit(self._version) for replica in self._fleet.replicas))

    async def release(self) -> None:
        if self._held_at is not None:
            self._say_updating(False)
            await self._order(hosts_pb2.HOLD_NONE)
            self.pause_seconds = time.monotonic() - self._held_at
            self._held_at = None

    async def _hold(self, hold: hosts_pb2.Hold) -> pb.Passes:
        if self._held_at is None:
            self._held_at = time.monotonic()
            self._say_updating(True)
        return await self._order(hold)

    async def _order(self, hold: hosts_pb2.Hold) -> pb.Passes:
        async def order(replica: Replica) -> list[hosts_pb2.Report]:
            with suppress(UnavailableError):  # Its hosts are gone, and their calls with them.
                try:
                    async with asyncio.timeout(_ANSWER_SECONDS):
                        return await replica.link.order(hosts_pb2.Order(hold=hold)) if replica.link else []
                except TimeoutError:
                    replica.restart(f"a host did not answer for {_ANSWER_SECONDS:g} s during a commit")
            return []

        by_replica = await asyncio.gather(*map(order, self._fleet.replicas))
        return passes.merged(pb.Passes.FromString(report.passes) for reports in by_replica for report in reports)

    def _say_updating(self, updating: bool) -> None:
        assert self._ingress.description
        self._ingress.serve(replace(self._ingress.description, updating=updating))
