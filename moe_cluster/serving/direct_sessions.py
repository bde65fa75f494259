"""The listening end of a direct connection, once its caller has shown a ticket."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from moe_cluster.errors import (
    CancelledError,
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from moe_cluster.serving.admission import REQUEST_OVERHEAD, Ticket
from moe_cluster.serving.ingress import Ingress
from moe_cluster.serving.jobs import Job
from moe_cluster.transport.framing import SMALL, Connection
from moe_cluster.wire import direct
from moe_cluster.wire.codec import write_error
from moe_cluster.wire.direct import Reply

_MOST_UNSENT = 4096  # pieces of replies. Past this, a client that reads none is not read either.
_ARRIVAL_SECONDS = 30.0  # for which a large frame may stall on its way in, while no other client needs its room
_SURPLUS_SECONDS = 10.0  # for which a connection past the client's limit stays open, to be told so


class _LinkSession:
    def __init__(self, connection: Connection, ingress: Ingress) -> None:
        self.connection, self._ingress = connection, ingress
        self._jobs: dict[int, Job] = {}

    def ended(self) -> None:
        for id in list(self._jobs):
            self._cancel(id)

    def _cancel(self, id: int) -> None:
        if job := self._jobs.get(id):
            late = job.deadline - time.monotonic() < 0.05  # The client's clock began a little before ours.
            error = (
                DeadlineExceededError("the deadline passed") if late else CancelledError("the request was cancelled")
            )
            self._ingress.finish(job, error)

    def _deliver(self, id: int, sent: Callable[[], object] | None, outcome: Reply | Error) -> None:
        del self._jobs[id]
        if isinstance(outcome, Reply):
            self.connection.send(direct.REPLY, id, direct.write_reply(outcome), sent)
        else:
            self._send_error(id, outcome, sent)

    def _send_error(self, id: int, error: Error, sent: Callable[[], object] | None) -> None:
        self.connection.send(direct.ERROR, id, [write_error(error).SerializeToString()], sent)


class DirectSession(_LinkSession):
    """With a client. `on_watch` is given the connection if it asks where the hosts are."""

    def __init__(
        self, connection: Connection, ingress: Ingress, client: int, on_watch: Callable[[Connection], object] = id
    ) -> None:
        super().__init__(connection, ingress)
        self.client, self.deadline, self._on_watch = client, 0.0, on_watch
        self.stalled_seconds, self.evict = connection.stalled_seconds, connection.close
        self._admission = ingress.admission
        self._arriving: Ticket | None = None
        self._surplus: Error | None = None
        connection.most_unsent = _MOST_UNSENT
        try:
            self._admission.open_stream(client)
        except Error as error:
            self._surplus = error
            asyncio.get_running_loop().call_later(_SURPLUS_SECONDS, connection.close)
        self._admission.watch(self)

    def admits(self, type: int, id: int, size: int) -> bool:
        if type != direct.REQUEST:
            if size or type not in (direct.CANCEL, direct.WATCH):
                self.connection.close()
            return not self.connection.closed
        try:
            if self._surplus:
                raise self._surplus
            if size > (most := self._ingress.limits.max_message_bytes):
                raise ResourceExhaustedError(f"message: {size} bytes, which is larger than max_message_bytes, {most}")
            if id in self._jobs:
                raise InvalidArgumentError(f"id: expected one that is not in flight on this connection, got {id}")
            self._arriving = self._admission.admit(self.client)
            self._admission.charge(self._arriving, size + REQUEST_OVERHEAD)
        except Error as error:
            self._refuse(id, error)
            return False
        if size > SMALL:
            self.deadline = max(self.deadline, time.monotonic() + _ARRIVAL_SECONDS)
        return True

    def receive(self, type: int, id: int, payload: Any) -> None:
        if type == direct.CANCEL:
            return self._cancel(id)
        if (ticket := self._arriving) is None:
            self._on_watch(self.connection)
            return None
        deliver = partial(self._deliver, id, partial(self._admission.release, ticket))
        try:
            job = self._ingress.accept(ticket, *direct.read_request(payload), deliver)
        except Error as error:
            return self._refuse(id, error)
        self._arriving, self.deadline, job.id = None, job.deadline, id
        self._jobs[id] = job
        return self._ingress.start(job)

    def ended(self) -> None:
        super().ended()
        self._release_arriving()
        self._admission.unwatch(self)
        if not self._surplus:
            self._admission.close_stream(self.client)

    def _refuse(self, id: int, error: Error) -> None:
        self._release_arriving()
        self._ingress.refused(error)
        self._send_error(id, error, None)

    def _release_arriving(self) -> None:
        if ticket := self._arriving:
            self._arriving = None
            self._admission.release(ticket)


class RelaySession(_LinkSession):
    """On a host, with its own front-end, which keeps the limits for the requests that it relays."""

    def admits(self, type: int, id: int, size: int) -> bool:
        return True

    def receive(self, type: int, id: int, payload: Any) -> None:
        if type == direct.CANCEL:
            return self._cancel(id)
        envelope, inputs = direct.read_request(payload)
        self._jobs[id] = job = self._ingress.accept_relayed(envelope, inputs, partial(self._deliver, id, None))
        if envelope.losses >= direct.ALONE_AFTER:
            job.on_step = lambda running: self.connection.send(direct.IN_STEP, id, [bytes([running])])
        return self._ingress.start(job)
