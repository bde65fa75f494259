"""Checks requests, keeps their deadlines and counts their outcomes. The front-end has one, and so has every host."""

import asyncio
import math
import time
from collections.abc import Callable

from moe_cluster.calls import Call, Description, Inputs, LayerInfo, Limits, check_call, converted_bytes
from moe_cluster.errors import (
    CancelledError,
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
    WeightsChangedError,
)
from moe_cluster.monitoring.meters import Meters
from moe_cluster.monitoring.refusals import RefusalLog
from moe_cluster.monitoring.slowness import SLOW_SECONDS, StallClock
from moe_cluster.serving.admission import Admission, Holder, Lease
from moe_cluster.serving.gate import Gate
from moe_cluster.serving.jobs import RESTARTING, Executor, Job
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.direct import Envelope, Reply
from moe_cluster.wire.hosts_pb2 import Hold

STARTING = "the hosts are starting"
Deliver = Callable[[Reply | Error], object]

_MOST_FORMS = 16384
_SWEEP_SECONDS = 0.25  # between looks at the deadlines, unless one is nearer


class Ingress:
    """It does not know which transport a request came by. Make it inside the event loop that is to keep its time."""

    def __init__(self, limits: Limits, meters: Meters, executor: Executor) -> None:
        self.limits = limits
        self.admission = Admission(limits)
        self.description: Description | None = None  # until the hosts are first ready
        self.refusals = RefusalLog()
        self._meters = meters
        self._executor = executor
        self._layers: dict[int, LayerInfo] = {}
        self._jobs: dict[Job, tuple[Deliver, Lease | None]] = {}
        self._plain_forms: set[object] = set()  # of inputs that were valid just as they came
        self._version = 0
        self._gate = Gate()
        self._stalls = StallClock()
        self._loop = asyncio.get_running_loop()
        self._sweeps_at = math.inf
        self._sweep_now = asyncio.Event()

    def serve(self, description: Description) -> None:
        self._layers = {info.layer: info for info in description.layers}
        self._version = description.version
        self.description = description

    def accept(self, id: int, lease: Lease, envelope: Envelope, inputs: Inputs) -> Job:
        """Raises the refusal, if there is one. The job does nothing until it is started."""
        if self.description is None:
            raise UnavailableError(STARTING)
        if not envelope.timeout >= 0:
            raise InvalidArgumentError(f"timeout_seconds: expected 0 or more, got {envelope.timeout}")
        info = self._layers.get(envelope.layer) or self.description.layer(envelope.layer)
        tokens, most = math.prod(inputs.x.shape[:-1]), self.limits.max_request_tokens
        if tokens > most:
            raise ResourceExhaustedError(f"x: {tokens} tokens, but max_request_tokens is {most}")
        call = self._check(info, inputs, lease)
        if envelope.impatient and not self._executor.ready:
            raise UnavailableError(RESTARTING)
        self._meters.accepted()
        job = self.job(id, call, envelope)
        lease.in_transit = False
        lease.deadline = job.deadline
        return job

    def job(self, id: int, call: Call, envelope: Envelope) -> Job:
        now = time.monotonic()
        deadline = now + (envelope.timeout or math.inf)
        return Job(id, call, envelope, now, deadline, self.finish, None, self._stalls.missed(now))

    def start(self, job: Job, deliver: Deliver, lease: Lease | None, more: bool = False) -> None:
        """A relayed job has no lease, since the front-end counts it. Any thread may deliver it, even this one."""
        self._jobs[job] = deliver, lease
        if job.deadline < self._sweeps_at:
            self._sweeps_at = job.deadline
            self._loop.call_soon_threadsafe(self._sweep_now.set)
        if not self._gate.holds(job):
            self._run(job, more)

    def hold(self, hold: Hold) -> pb.Passes:
        """On a host: makes calls wait, or lets them go on. Returns the passes that are under way."""
        released = self._gate.set(hold)
        for job in released:
            if not job.done:
                self._run(job, more=True)
        return self._gate.passes(list(self._jobs)) if hold else pb.Passes()

    def finish(self, job: Job, outcome: Reply | Error) -> None:
        self._gate.leave(job)
        deliver, lease = self._jobs.pop(job, (None, None))
        if deliver is None:
            return
        job.done = True
        if isinstance(outcome, Error):
            self._executor.withdraw(job)
        if lease:
            lease.in_transit = True
            self._count(job, outcome, lease.holder)
        deliver(outcome)

    def cancel(self, job: Job) -> None:
        """Its caller has given it up. That counts as a missed deadline if one was near: our clock began later."""
        late = job.deadline - time.monotonic() < 0.05
        error = DeadlineExceededError("the deadline passed") if late else CancelledError("the request was cancelled")
        self.finish(job, error)

    def refused(self, error: Error, client: str) -> None:
        self.refusals.add(error, client)
        self._meters.refused(error.code)
        error.__traceback__ = None  # It would keep the request's rows in a cycle.

    async def keep_deadlines(self) -> None:
        """Runs until it is cancelled. A timer for each job would be a tenth of a small request's cost."""
        while True:
            self._sweep_now.clear()
            self._sweeps_at = time.monotonic() + _SWEEP_SECONDS
            self._sweeps_at = min(self._expire(), self._sweeps_at)
            timer = self._loop.call_at(self._sweeps_at, self._sweep_now.set)
            await self._sweep_now.wait()
            timer.cancel()
            await asyncio.sleep(1e-3 + 2e-5 * len(self._jobs))  # So the sweeps take a few percent of the time.

    def _run(self, job: Job, more: bool) -> None:
        layer, pinned = job.call.layer, job.envelope.digest
        served = self._layers[layer].weights_digest
        if pinned and pinned != served:
            self.finish(job, WeightsChangedError.of(layer, pinned, served))
        elif job.call.tokens:
            self._executor.add(job, more)
        else:
            self.finish(job, Reply(job.call.arrays[:1], 0, 0, served, self._version))

    def _check(self, info: LayerInfo, inputs: Inputs, lease: Lease) -> Call:
        """An engine sends the same shapes again and again, and looking them up is quicker than checking."""
        form = info.layer, *[None if array is None else (array.shape, array.dtype) for array in inputs]
        if form in self._plain_forms:
            return Call.of(info.layer, inputs)
        if copies := converted_bytes(inputs):
            self.admission.charge(lease, copies)
        call = check_call(info, inputs, may_be_fp8=True)
        if not copies and inputs.flat() is inputs:
            if len(self._plain_forms) > _MOST_FORMS:
                self._plain_forms.clear()
            self._plain_forms.add(form)
        return call

    def _expire(self) -> float:
        """Returns the next deadline."""
        now, soonest = time.monotonic(), math.inf
        when = "before the answer was ready" if self._executor.ready else f"while {RESTARTING}"
        for job in list(self._jobs):
            if job.deadline <= now:
                self.finish(job, DeadlineExceededError(f"the deadline passed {when}"))
            elif job.deadline < soonest:
                soonest = job.deadline
        self.admission.evict_expired(now)
        return soonest

    def _count(self, job: Job, outcome: Reply | Error, holder: Holder) -> None:
        seconds = time.monotonic() - job.arrived
        if seconds + job.unread_seconds > SLOW_SECONDS:
            self._meters.note_slow(_slow(job, seconds, outcome, holder.address))
        if isinstance(outcome, Error):
            self.refused(outcome, holder.address)
        else:
            self._meters.answered(outcome.queue_seconds, seconds)


def _slow(job: Job, seconds: float, outcome: Reply | Error, client: str) -> pb.Slow:
    call, unread = job.call, job.unread_seconds
    event = pb.Slow(kind="request", id=job.id, seconds=seconds + unread, unread_seconds=unread, outcome="OK")
    event.MergeFrom(pb.Slow(layer=call.layer, tokens=call.tokens, bytes=call.inputs().nbytes, client=client))
    if isinstance(outcome, Error):
        event.outcome = outcome.code
    else:
        event.MergeFrom(pb.Slow(queue_seconds=outcome.queue_seconds, compute_seconds=outcome.compute_seconds))
    return event
