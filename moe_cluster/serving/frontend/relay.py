"""Passes the front-end's jobs on to the hosts, and again to other hosts if those are lost."""

import asyncio
import functools
import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from moe_cluster.calls import successors
from moe_cluster.client.cutting import Part, spread
from moe_cluster.client.link import Link, Lost
from moe_cluster.client.scatter import Scatter
from moe_cluster.client.turns import Turns
from moe_cluster.errors import Error, InternalError, UnavailableError, WeightsChangedError
from moe_cluster.serving.frontend.gang_link import GangLink
from moe_cluster.serving.jobs import RESTARTING, Job
from moe_cluster.wire.direct import ALONE_AFTER, Reply
from moe_cluster.wire.passes import Passes

if TYPE_CHECKING:
    from moe_cluster.serving.frontend.fleet import Fleet

log = logging.getLogger(__name__)

_BLOCKED_SECONDS = 0.1  # after which no more rows are written to a host that reads none


class Relay:
    """An ingress's `Executor`. It keeps no queue while a gang is ready, since the hosts' queues are fair."""

    def __init__(self, fleet: "Fleet") -> None:
        self.fleet = fleet
        self.successors: dict[int, int] = {}
        self._relayed: dict[Job, _Relayed] = {}
        self._loop = asyncio.get_running_loop()
        self._thread = threading.current_thread()
        self._retry: asyncio.TimerHandle | None = None
        firsts = itertools.count(-1)
        self._turns_of = functools.lru_cache(maxsize=4096)(lambda client: Turns(next(firsts)))

    @property
    def ready(self) -> bool:
        return bool(self.fleet.gangs)

    @property
    def queued_tokens(self) -> int:
        return sum(job.call.tokens for job, relayed in self._relayed.items() if not relayed.gangs)

    def serve(self, layers: Sequence[int]) -> None:
        self.successors = successors(layers)
        self._passes_of = functools.lru_cache(maxsize=4096)(lambda client: Passes(layers))

    def add(self, job: Job, more: bool = False) -> None:
        self._in_loop(self._add, job)

    def withdraw(self, job: Job) -> None:
        self._in_loop(self._withdraw, job)

    def reroute(self) -> None:
        """Sends the jobs that wait for a gang or for room on the way to one, and those whose gang has fallen silent."""
        self._retry = None
        for relayed in list(self._relayed.values()):
            is_stuck = any(gang.silent and not gang.failure and gang not in self.fleet.gangs for gang in relayed.gangs)
            if (is_stuck or not relayed.gangs) and not relayed.job.done:
                relayed.send()

    def reroute_soon(self) -> None:
        self._retry = self._retry or self._loop.call_later(_BLOCKED_SECONDS, self.reroute)

    def _in_loop(self, method: Callable[[Job], None], job: Job) -> None:
        if threading.current_thread() is self._thread:
            method(job)
        else:
            self._loop.call_soon_threadsafe(method, job)

    def _add(self, job: Job) -> None:
        if job.done:
            return
        self.fleet.meters.relayed_tokens += job.call.tokens
        self.fleet.meters.rerun_steps += job.envelope.losses  # Its client had sent it straight to a host.
        turns = self._turns_of(job.envelope.client)
        turn = turns.take(job.call.layer, self.successors)
        passes = None if job.envelope.mark.id else self._passes_of(job.envelope.client)
        self._relayed[job] = relayed = _Relayed(self, job, turn, turns.is_engine, passes)
        relayed.send()

    def _withdraw(self, job: Job) -> None:
        if relayed := self._relayed.pop(job, None):
            relayed.cancel()
            relayed.leave_pass()


class _Relayed(Scatter):
    def __init__(self, relay: Relay, job: Job, turn: int, is_engine: bool, passes: Passes | None) -> None:
        """`passes` are those of a client that does not mark its own."""
        super().__init__(job.envelope, job.call.inputs(), job.deadline)
        self._passes = passes
        self._answered = False
        if passes:
            self._call = passes.enter(job.call.layer, None)
            self.envelope = self.envelope._replace(mark=passes.mark(self._call))
        self.job = job
        self.gangs: dict[GangLink, int] = {}  # that have its rows now, and how many
        self._relay = relay
        self._turn = turn
        self._is_engine = is_engine
        self._sent_at = 0.0
        self._last_gangs: list[GangLink] = []

    def route(self) -> Sequence[tuple[Link, Part]]:
        gangs = self._relay.fleet.gangs
        if not gangs:
            if self.envelope.impatient:
                raise UnavailableError(RESTARTING)
            return []
        first = self._turn % len(gangs)
        gangs = gangs[first:] + gangs[:first]
        if not self._is_engine:
            gangs.sort(key=lambda gang: gang.relayed_tokens)
        if self.envelope.losses >= ALONE_AFTER:
            parts = [(gangs[0].takers.hosts[0], Part(self.inputs))]
        else:
            parts = spread(self.inputs, [gang.takers for gang in gangs])
        self._sent_at = time.monotonic()
        # Rows cannot be taken back from a connection, so there they would outlive their deadlines and their room.
        if any(host.rows.connection.stalled_seconds(self._sent_at) > _BLOCKED_SECONDS for host, _ in parts):
            self._relay.reroute_soon()
            return []
        for host, part in parts:
            gang = next(gang for gang in gangs if gang.name == host.route.gang)
            gang.relayed_tokens += len(part.inputs.x)
            self.gangs[gang] = self.gangs.get(gang, 0) + len(part.inputs.x)
        self._last_gangs = list(self.gangs)
        return [(host.rows, part) for host, part in parts]

    def cancel(self) -> None:
        super().cancel()
        while self.gangs:
            gang, tokens = self.gangs.popitem()
            gang.relayed_tokens -= tokens

    def leave_pass(self) -> None:
        if self._passes:
            self._passes.leave(self._call, self._answered)

    def lost(self, loss: Lost) -> None:
        """After two losses a job has its steps to itself. If one of those is lost as well, the job is to blame."""
        losses = self.envelope.losses + 1
        if losses > ALONE_AFTER and loss.started:
            log.error("a request for layer %d has lost its hosts %d times", self.envelope.layer, losses)
            reason = self._last_gangs[0].failure
            raise InternalError(f"this request lost its hosts {losses} times, and is given up: {reason}")
        self._relay.fleet.meters.rerun_steps += 1

    def deliver(self, outcome: Reply | Error) -> None:
        job = self.job
        if isinstance(outcome, Reply) and self._passes:
            try:
                self._call.require_one_version("", outcome.version, {})
                self._answered = True
            except WeightsChangedError as error:
                outcome = error
        self._relay.withdraw(job)
        if isinstance(outcome, Reply):
            queued = self._sent_at - job.arrived + outcome.queue_seconds
            outcome = outcome._replace(queue_seconds=queued, compute_seconds=time.monotonic() - job.arrived - queued)
        job.finish(job, outcome)
