"""A connection's or a call's requests, from their arrival until their replies have left."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from moe_cluster.calls import Call, Inputs
from moe_cluster.errors import Error, InvalidArgumentError, ResourceExhaustedError, one_line
from moe_cluster.serving.admission import Lease
from moe_cluster.serving.ingress import Ingress
from moe_cluster.serving.jobs import Job
from moe_cluster.transport.threaded import ThreadedConnection
from moe_cluster.wire import direct
from moe_cluster.wire.codec import write_error
from moe_cluster.wire.direct import Envelope, Reply

_SURPLUS_SECONDS = 10.0  # for which a connection past the client's limit stays open, to be told so


class Session(ABC):
    """A subclass reads the requests and writes the replies. It is the `Holder` of their leases."""

    def __init__(self, ingress: Ingress, client: int = 0) -> None:
        self.client = client
        self._ingress = ingress
        self._admission = ingress.admission
        self._jobs: dict[int, Job] = {}

    @property
    @abstractmethod
    def address(self) -> str: ...

    @abstractmethod
    def stalled_seconds(self, now: float) -> float: ...

    @abstractmethod
    def evict(self) -> None: ...

    @abstractmethod
    def _send(self, id: int, outcome: Reply | Error, lease: Lease | None) -> None:
        """It releases the lease once the reply has left."""

    def _admit(self, id: int, size: int) -> Lease:
        if id in self._jobs:
            raise InvalidArgumentError(f"id: expected one that is not in flight on this connection, got {id}")
        return self._admission.admit(self, size)

    def _accept(self, id: int, lease: Lease, read: Callable[[], tuple[Envelope, Inputs]], more: bool = False) -> None:
        try:
            job = self._ingress.accept(id, lease, *read())
        except Error as error:
            self._refuse(id, error, lease)
        except MemoryError as error:
            self._refuse(id, ResourceExhaustedError(f"the service is {one_line(error)}"), lease)
        else:
            self._start(job, lease, more)

    def _start(self, job: Job, lease: Lease | None, more: bool) -> None:
        self._jobs[job.id] = job
        self._ingress.start(job, partial(self._deliver, job.id, lease), lease, more)

    def _deliver(self, id: int, lease: Lease | None, outcome: Reply | Error) -> None:
        del self._jobs[id]
        self._send(id, outcome, lease)

    def _refuse(self, id: int, error: Error, lease: Lease | None = None) -> None:
        self._ingress.refused(error, self.address)
        self._send(id, error, lease)

    def _cancel(self, id: int) -> None:
        if job := self._jobs.get(id):
            self._ingress.cancel(job)


class RelaySession(Session):
    """On a host, with its own front-end, which has already admitted and checked the requests that it relays."""

    def __init__(self, connection: ThreadedConnection, ingress: Ingress, client: int = 0) -> None:
        super().__init__(ingress, client)
        self._connection = connection

    @property
    def address(self) -> str:
        return self._connection.peer

    def admits(self, type: int, id: int, size: int) -> bool:
        return True

    def receive(self, type: int, id: int, payload: Any) -> None:
        if type == direct.CANCEL:
            return self._cancel(id)
        envelope, inputs = direct.read_request(payload)
        job = self._ingress.job(id, Call.of(envelope.layer, inputs), envelope)
        if envelope.losses >= direct.ALONE_AFTER:
            job.on_step = lambda running: self._connection.send(direct.IN_STEP, id, [bytes([running])])
        return self._start(job, None, self._connection.has_more)

    def ended(self) -> None:
        for id in list(self._jobs):
            self._cancel(id)

    def stalled_seconds(self, now: float) -> float:
        return self._connection.stalled_seconds(now)

    def evict(self) -> None:
        self._connection.close()

    def _send(self, id: int, outcome: Reply | Error, lease: Lease | None) -> None:
        sent = partial(self._admission.release, lease) if lease else None
        if isinstance(outcome, Reply):
            self._connection.send(direct.REPLY, id, direct.write_reply(outcome), sent)
        else:
            self._connection.send(direct.ERROR, id, [write_error(outcome).SerializeToString()], sent)


class DirectSession(RelaySession):
    """With a client, whose requests must be admitted and checked. `on_watch` is called if it asks for the routes."""

    def __init__(
        self, connection: ThreadedConnection, ingress: Ingress, client: int, on_watch: Callable[[], Any] | None = None
    ) -> None:
        super().__init__(connection, ingress, client)
        self._on_watch = on_watch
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
            self._arriving = self._admit(id, size)
        except Error as error:
            self._refuse(id, error)
        return self._arriving is not None

    def receive(self, type: int, id: int, payload: Any) -> None:
        if type == direct.CANCEL:
            self._cancel(id)
        elif lease := self._arriving:
            self._arriving = None
            self._accept(id, lease, partial(direct.read_request, payload, self.client), self._connection.has_more)
        elif self._on_watch:
            self._on_watch()

    def ended(self) -> None:
        super().ended()
        if self._arriving:
            self._admission.release(self._arriving)
        if not self._surplus:
            self._admission.close_stream(self.client)
