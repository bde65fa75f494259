"""The calling end of a direct connection. Any number of requests share it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from moe_cluster.calls import Inputs
from moe_cluster.errors import Error
from moe_cluster.transport.frames import Connection
from moe_cluster.wire import direct
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.codec import read_error
from moe_cluster.wire.direct import Envelope, Reply

_LONGEST_NOTICE = 64 << 20  # bytes, of a frame that answers no request


class Lost(NamedTuple):
    """The connection ended before the answer came."""

    started: bool = False  # The host had said that one of this request's own steps was running.


Outcome = Reply | Error | Lost
Deliver = Callable[[Outcome], object]


class Link(Protocol):
    def request(self, envelope: Envelope, inputs: Inputs, deliver: Deliver) -> int:
        """Returns the request's id. `deliver` is called once, unless the request is cancelled."""

    def cancel(self, id: int) -> None:
        """Does nothing if the request has been answered."""


class Observer(Protocol):
    def notice(self, link: "DirectLink", type: int, id: int, payload: Any) -> None:
        """A frame that answers no request."""

    def link_ended(self, link: "DirectLink") -> None:
        """It is called before any request hears of the loss."""


@dataclass(slots=True)
class _Sent:
    deliver: Deliver
    longest_reply: int
    started: bool = False


class DirectLink:
    def __init__(self, connection: Connection, observer: Observer | None = None) -> None:
        self.connection = connection
        self.observer = observer
        self._ids = itertools.count(1)
        self._sent: dict[int, _Sent] = {}

    @property
    def busy(self) -> bool:
        return bool(self._sent)

    def request(self, envelope: Envelope, inputs: Inputs, deliver: Deliver) -> int:
        parts, id = direct.write_request(envelope, inputs), next(self._ids)
        if self.connection.closed:
            deliver(Lost())
        else:
            self._sent[id] = _Sent(deliver, direct.longest_reply(inputs.x))
            self.connection.send(direct.REQUEST, id, parts)
        return id

    def cancel(self, id: int) -> None:
        if self._sent.pop(id, None):
            self.connection.send(direct.CANCEL, id)

    def admits(self, type: int, id: int, size: int) -> bool:
        if type not in (direct.REPLY, direct.ERROR):
            most = _LONGEST_NOTICE
        elif sent := self._sent.get(id):
            most = sent.longest_reply
        else:
            return False  # It was cancelled.
        if size > most:
            self.connection.close()
        return size <= most

    def receive(self, type: int, id: int, payload: Any) -> None:
        if type in (direct.REPLY, direct.ERROR):
            outcome = read_outcome(type, payload)
            if sent := self._sent.pop(id, None):
                sent.deliver(outcome)
        elif type == direct.IN_STEP:
            if sent := self._sent.get(id):
                sent.started = any(payload)
        elif self.observer:
            self.observer.notice(self, type, id, payload)

    def ended(self) -> None:
        if self.observer:
            self.observer.link_ended(self)
        while self._sent:
            sent = self._sent.pop(next(iter(self._sent)))
            sent.deliver(Lost(sent.started))


def read_outcome(type: int, payload: Any) -> Reply | Error:
    return direct.read_reply(payload) if type == direct.REPLY else read_error(pb.Error.FromString(bytes(payload)))
