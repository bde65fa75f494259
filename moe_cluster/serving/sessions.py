"""The listening end of a direct connection, once its caller has shown a ticket."""

from collections.abc import Callable
from functools import partial
from typing import Any

from moe_cluster.calls import Call
from moe_cluster.errors import Error, InvalidArgumentError, ResourceExhaustedError
from moe_cluster.serving.admission import Lease
from moe_cluster.serving.ingress import Ingress
from moe_cluster.serving.jobs import Job
from moe_cluster.transport.threaded import ThreadedConnection
from moe_cluster.wire import direct
from moe_cluster.wire.codec import write_error
from moe_cluster.wire.direct import Reply

_SURPLUS_SECONDS = 10.0  # for which a connection past the client's limit stays open, to be told so


class RelaySession:
    """On a host, with its own front-end, which has already admitted and checked the requests that it relays."""

    def __init__(self, connection: ThreadedConnection, ingress: Ingress) -> None:
        self._connection = connection
        self._ingress = ingress
        self._jobs: dict[int, Job] = {}

    def admits(self, type: int, id: int, size: int) -> bool:
        return True

    def receive(self, type: int, id: int, payload: Any) -> None:
        if type == direct.CANCEL:
            return self._cancel(id)
        envelope, inputs = direct.read_request(payload)
        job = self._ingress.job(id, Call.of(envelope.layer, inputs), envelope)
        if envelope.losses >= direct.ALONE_AFTER:
            job.on_step = lambda running: self._connection.send(direct.IN_STEP, id, [bytes([running])])
        return self._start(job, None)

    def ended(self) -> None:
        for id in list(self._jobs):
            self._cancel(id)

    def _start(self, job: Job, lease: Lease | None) -> None:
        self._jobs[job.id] = job
        self._ingress.start(job, partial(self._deliver, job.id, lease), lease, self._connection.has_more)

    def _cancel(self, id: int) -> None:
        if job := self._jobs.get(id):
            self._ingress.cancel(job)

    def _deliver(self, id: int, lease: Lease | None, outcome: Reply | Error) -> None:
        del self._jobs[id]
        sent = partial(self._ingress.admission.release, lease) if lease else None
        if isinstance(outcome, Reply):
            self._connection.send(direct.REPLY, id, direct.write_reply(outcome), sent)
        else:
            self._send_error(id, outcome, sent)

    def _send_error(self, id: int, error: Error, sent: Callable[[], object] | None = None) -> None:
        self._connection.send(direct.ERROR, id, [write_error(error).SerializeToString()], sent)


class DirectSession(RelaySession):
    """With a client, whose requests must be admitted and checked. `on_watch` is called if it asks for the routes."""

    def __init__(
        self, connection: ThreadedConnection, ingress: Ingress, client: int, on_watch: Callable[[], Any] | None = None
    ) -> None:
        super().__init__(connection, ingress)
        self.client = client
        self._on_watch = on_watch
        self._admission = ingress.admission
        self._arriving: Lease | None = None
        self._surplus = ""  # why this connection is one too many
        try:
            self._admission.open_stream(client)
        except Error as error:
            self._surplus = str(error)
            connection.close_after(_SURPLUS_SECONDS)

    def admits(self, type: int, id: int, size: int) -> bool:
        if type != direct.REQUEST:
            if size or type not in (direct.CANCEL, direct.WATCH):
                self._connection.close()
            return not self._connection.closed
        most = self._ingress.limits.max_message_bytes
        try:
            if self._surplus:
                raise ResourceExhaustedError(self._surplus)
            if size > most:
                raise ResourceExhaustedError(f"message: {size} bytes, which is larger than max_message_bytes, {most}")
            if id in self._jobs:
                raise InvalidArgumentError(f"id: expected one that is not in flight on this connection, got {id}")
            self._arriving = self._admission.admit(self, size)
        except Error as error:
            self._refuse(id, error)
            return False
        return True

    def receive(self, type: int, id: int, payload: Any) -> None:
        if type == direct.CANCEL:
            self._cancel(id)
        elif lease := self._arriving:
            try:
                job = self._ingress.accept(id, lease, *direct.read_request(payload, self.client))
            except Error as error:
                return self._refuse(id, error)
            self._arriving = None
            self._start(job, lease)
        elif self._on_watch:
            self._on_watch()

    def ended(self) -> None:
        super().ended()
        self._release_arriving()
        if not self._surplus:
            self._admission.close_stream(self.client)

    def stalled_seconds(self, now: float) -> float:
        return self._connection.stalled_seconds(now)

    def evict(self) -> None:
        self._connection.close()

    def _refuse(self, id: int, error: Error) -> None:
        self._release_arriving()
        self._ingress.refused(error)
        self._send_error(id, error)

    def _release_arriving(self) -> None:
        if self._arriving:
            self._admission.release(self._arriving)
            self._arriving = None
