"""Passes the front-end's jobs on to the hosts, and again to other hosts if those are lost."""

import asyncio
import itertools
import logging
import math
import time
from dataclasses import dataclass, field
from functools import partial

from moe_cluster.client.cutting import Part, spread
from moe_cluster.client.link import Lost, Outcome
from moe_cluster.errors import InternalError, UnavailableError
from moe_cluster.serving.fleet import Fleet
from moe_cluster.serving.gang_link import GangLink, HostLink
from moe_cluster.serving.jobs import RESTARTING, Job
from moe_cluster.wire.direct import ALONE_AFTER, WHOLE, Reply, joined

log = logging.getLogger(__name__)

_BLOCKED_SECONDS = 0.1  # after which no more rows are written to a host that reads none


@dataclass(eq=False, slots=True)
class _Try:
    sent_at: float
    sends: list[tuple[GangLink, HostLink, int, int]] = field(default_factory=list)  # with each one's id and tokens
    replies: dict[int, Reply] = field(default_factory=dict)


class Relay:
    """An ingress's `Outlet`. It keeps no queue while a gang is ready, since the hosts' queues are fair."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._waiting: dict[Job, None] = {}  # for a gang, or for room on the way to one
        self._tries: dict[Job, _Try] = {}
        self._turns = itertools.count()
        fleet.on_change = self._fleet_changed

    @property
    def ready(self) -> bool:
        return bool(self._fleet.gangs)

    @property
    def queued_tokens(self) -> int:
        return sum(job.call.tokens for job in self._waiting)

    def add(self, job: Job) -> None:
        self._fleet.meters.relayed_tokens += job.call.tokens
        if job.envelope.losses:  # Its client had sent it straight to a host.
            self._fleet.meters.rerun_steps += 1
        self._send(job)

    def withdraw(self, job: Job) -> None:
        self._waiting.pop(job, None)
        for gang, host, id, tokens in self._tries.pop(job).sends if job in self._tries else ():
            gang.relayed_tokens -= tokens
            host.rows.cancel(id)

    def _send(self, job: Job) -> None:
        if not (gangs := self._fleet.gangs_for(job.call.layer, job.envelope.digest)):
            if job.envelope.impatient:
                return job.finish(job, UnavailableError(RESTARTING))
            self._waiting[job] = None
            return None
        turn, now, inputs = next(self._turns), time.monotonic(), job.call.inputs()
        first = turn % len(gangs)
        gangs = sorted(gangs[first:] + gangs[:first], key=lambda gang: gang.relayed_tokens)
        if job.envelope.losses >= ALONE_AFTER:
            parts = [(gangs[0].takers[0], Part(inputs, WHOLE))]
        else:
            parts = spread(inputs, [gang.takers for gang in gangs], turn // len(gangs))
        if any(host.rows.connection.stalled_seconds(now) > _BLOCKED_SECONDS for host, _ in parts):
            return self._park(job)
        timeout = 0 if job.deadline == math.inf else max(1e-6, job.deadline - now)
        self._tries[job] = attempt = _Try(now)
        for index, (host, part) in enumerate(parts):
            gang, tokens = next(gang for gang in gangs if gang.name == host.route.gang), len(part.inputs.x)
            envelope = job.envelope._replace(timeout=timeout, share=part.share)
            id = host.rows.request(envelope, part.inputs, partial(self._receive, job, gang, index))
            gang.relayed_tokens += tokens
            attempt.sends.append((gang, host, id, tokens))
        return None

    def _park(self, job: Job) -> None:
        """Rows cannot be taken back from a connection, so there they would outlive their deadlines and their room."""
        if not self._waiting:
            asyncio.get_running_loop().call_later(_BLOCKED_SECONDS, self._fleet_changed)
        self._waiting[job] = None

    def _receive(self, job: Job, gang: GangLink, index: int, outcome: Outcome) -> None:
        if isinstance(outcome, Lost):
            self.withdraw(job)
            return self._rerun(job, outcome, gang.failure)
        if not isinstance(outcome, Reply):
            return job.finish(job, outcome)
        (attempt := self._tries[job]).replies[index] = outcome
        if len(attempt.replies) < len(attempt.sends):
            return None
        self.withdraw(job)
        if (whole := joined([attempt.replies[n] for n in range(len(attempt.sends))], at_once=True)) is None:
            return self._send(job)  # Its parts met two sets of weights.
        queued = attempt.sent_at - job.arrived + whole.queue_seconds
        return job.finish(job, Reply(whole.y, queued, time.monotonic() - job.arrived - queued, whole.digest))

    def _rerun(self, job: Job, lost: Lost, reason: str) -> None:
        """After two losses a job has its steps to itself. If one of those is lost as well, the job is to blame."""
        losses = job.envelope.losses
        if losses >= ALONE_AFTER and lost.started:
            log.error("a request for layer %d has lost its hosts %d times", job.call.layer, losses + 1)
            error = InternalError(f"this request lost its hosts {losses + 1} times, and is given up: {reason}")
            return job.finish(job, error)
        job.envelope = job.envelope._replace(losses=min(losses + 1, ALONE_AFTER))
        self._fleet.meters.rerun_steps += 1
        return self._send(job)

    def _fleet_changed(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for job, attempt in list(self._tries.items()):
            if any(gang.silent and gang not in self._fleet.gangs and not gang.failure for gang, *_ in attempt.sends):
                self.withdraw(job)
                waiting[job] = None
        for job in waiting:
            self._send(job)
