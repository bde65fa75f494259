"""Checks requests, keeps their deadlines and counts their outcomes. The front-end has one, and so has every host."""

import asyncio
import math
import time
from collections.abc import Callable

import numpy as np

from moe_cluster.calls import Call, Description, Inputs, LayerInfo, Limits, converted_bytes
from moe_cluster.errors import (
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
    WeightsChangedError,
)
from moe_cluster.monitoring.meters import Meters
from moe_cluster.monitoring.slowness import SLOW_SECONDS, Pulse
from moe_cluster.serving.admission import Admission, Ticket
from moe_cluster.serving.jobs import RESTARTING, Job, Outlet
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.direct import Envelope, Reply
from moe_cluster.wire.rows import call_from, in_dtype

STARTING = "the hosts are starting"
Deliver = Callable[[Reply | Error], object]


class Ingress:
    """It does not know which transport a request came by."""

    def __init__(self, limits: Limits, meters: Meters, outlet: Outlet) -> None:
        self.limits, self.admission, self.meters, self._outlet = limits, Admission(limits), meters, outlet
        self.description: Description | None = None  # until the hosts are first ready
        self._layers: dict[int, LayerInfo] = {}
        # With the dtype to answer in. A job that the front-end relays has none, since it is counted and cast there.
        self._jobs: dict[Job, tuple[Deliver, np.dtype | None]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._pulse = Pulse()

    def serve(self, description: Description) -> None:
        self.description, self._layers = description, {info.layer: info for info in description.layers}

    def accept(self, ticket: Ticket, envelope: Envelope, inputs: Inputs, deliver: Deliver) -> Job:
        """Raises the refusal, if there is one. The job does nothing until it is started."""
        if self.description is None:
            raise UnavailableError(STARTING)
        if not envelope.timeout >= 0:
            raise InvalidArgumentError(f"timeout_seconds: expected 0 or more, got {envelope.timeout}")
        info = self._layers.get(envelope.layer) or self.description.layer(envelope.layer)
        # Sizes are checked while the tensors are still views of the message.
        if (tokens := math.prod(inputs.x.shape[:-1])) > (most := self.limits.max_request_tokens):
            raise ResourceExhaustedError(f"x: {tokens} tokens, but max_request_tokens is {most}")
        if copies := converted_bytes(inputs, info):
            self.admission.charge(ticket, copies)
        call = call_from(info, inputs)
        if envelope.impatient and not self._outlet.ready:
            raise UnavailableError(RESTARTING)
        self.meters.requests += 1
        envelope = envelope._replace(client=ticket.client, losses=min(envelope.losses, 1))  # Only the relay counts on.
        return self._job(call, envelope, deliver, inputs.x.dtype)

    def accept_relayed(self, envelope: Envelope, inputs: Inputs, deliver: Deliver) -> Job:
        """For a request that the front-end has already admitted, checked and cast."""
        return self._job(Call.of(envelope.layer, inputs), envelope, deliver, None)

    def start(self, job: Job) -> None:
        """The job may be delivered before this returns."""
        layer, pinned = job.call.layer, job.envelope.digest
        served = self._layers[layer].weights_digest
        if pinned and pinned != served:
            self.finish(job, WeightsChangedError.of(layer, pinned, served))
        elif job.call.tokens:
            self._outlet.add(job)
        else:
            self.finish(job, Reply(job.call.arrays[0], 0, 0, served))

    def finish(self, job: Job, outcome: Reply | Error) -> None:
        if (entry := self._jobs.pop(job, None)) is None:
            return
        deliver, dtype = entry
        seconds = time.monotonic() - job.arrived
        if dtype is not None and seconds + job.unread_seconds > SLOW_SECONDS:
            self.meters.note_slow(_slow(job, seconds, outcome))
        if isinstance(outcome, Error):
            self._outlet.withdraw(job)
            if dtype is not None:
                self.refused(outcome)
        elif dtype is not None:
            self.meters.answered(outcome.queue_seconds, seconds)
            if outcome.y.dtype != dtype:
                outcome = outcome._replace(y=in_dtype(outcome.y, dtype))
        deliver(outcome)

    def refused(self, error: Error) -> None:
        self.meters.outcomes[error.code] += 1
        error.__traceback__ = None  # It would keep the request's rows in a cycle.

    def _job(self, call: Call, envelope: Envelope, deliver: Deliver, dtype: np.dtype | None) -> Job:
        now = time.monotonic()
        job = Job(call, envelope, now, now + (envelope.timeout or math.inf), self.finish)
        self._jobs[job], job.unread_seconds = (deliver, dtype), self._pulse.missed(now)
        if job.deadline < self._timer_at:
            self._expire_at(job.deadline)
        return job

    def _expire_at(self, when: float) -> None:
        """One timer serves all jobs. A timer for each would be a tenth of a small request's cost."""
        if self._timer:
            self._timer.cancel()
        self._timer_at = when = min(when, time.monotonic() + 3600)
        self._timer = asyncio.get_running_loop().call_at(when, self._expire)

    def _expire(self) -> None:
        now, self._timer_at = time.monotonic(), math.inf
        when = "before the answer was ready" if self._outlet.ready else f"while {RESTARTING}"
        for job in [job for job in self._jobs if job.deadline <= now]:
            self.finish(job, DeadlineExceededError(f"the deadline passed {when}"))
        if self._jobs:  # The pause keeps these scans to a few percent of the time.
            self._expire_at(max(min(job.deadline for job in self._jobs), now + 1e-3 + 4e-6 * len(self._jobs)))


def _slow(job: Job, seconds: float, outcome: Reply | Error) -> pb.Slow:
    call, unread = job.call, job.unread_seconds
    event = pb.Slow(kind="request", id=job.id, seconds=seconds + unread, unread_seconds=unread, outcome="OK")
    event.layer, event.tokens, event.bytes = call.layer, call.tokens, sum(array.nbytes for array in call.arrays)
    if isinstance(outcome, Error):
        event.outcome = outcome.code
    else:
        event.queue_seconds, event.compute_seconds = outcome.queue_seconds, outcome.compute_seconds
    return event
