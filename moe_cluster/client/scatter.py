"""Sends a request's parts, joins their answers, and sends them again if it must. Clients and the relay share it."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

from moe_cluster.calls import Inputs
from moe_cluster.client.cutting import Part
from moe_cluster.client.link import Link, Lost, Outcome
from moe_cluster.errors import Error
from moe_cluster.wire.direct import ALONE_AFTER, Envelope, Reply, joined
from moe_cluster.wire.rows import renumbered


class Scatter(ABC):
    """A subclass says where the parts go, and takes the outcome."""

    def __init__(self, envelope: Envelope, inputs: Inputs, deadline: float) -> None:
        self.envelope = envelope
        self.inputs = inputs
        self._deadline = deadline
        self._sent: list[tuple[Link, int]] = []
        self._replies: list[Reply | None] = []  # of the latest try

    @abstractmethod
    def route(self) -> Sequence[tuple[Link, Part]]:
        """Returns no parts if `send` will be called again later. An `Error` that it raises is the outcome."""

    @abstractmethod
    def lost(self, loss: Lost) -> None:
        """A part's connection has ended. The request is sent again, unless this raises an `Error`."""

    @abstractmethod
    def deliver(self, outcome: Reply | Error) -> None: ...

    def send(self, loss: Lost | None = None) -> None:
        self.cancel()
        try:
            if loss is not None:
                self.lost(loss)
                self.envelope = self.envelope._replace(losses=min(self.envelope.losses + 1, ALONE_AFTER))
            parts = self.route()
        except Error as error:
            return self.deliver(error)
        timeout = 0 if self._deadline == math.inf else max(1e-6, self._deadline - time.monotonic())
        replies: list[Reply | None] = [None] * len(parts)
        self._replies = replies
        for index, (link, part) in enumerate(parts):
            envelope = self.envelope._replace(timeout=timeout, share=part.share)
            id = link.request(envelope, part.inputs, partial(self._receive, index, part.first_token))
            if self._replies is not replies:  # It failed at once.
                break
            self._sent.append((link, id))
        return None

    def cancel(self) -> None:
        """Withdraws whatever is still out."""
        sent, self._sent = self._sent, []
        self._replies = []
        for link, id in sent:
            link.cancel(id)

    def _receive(self, index: int, first_token: int, outcome: Outcome) -> None:
        if isinstance(outcome, Lost):
            return self.send(outcome)
        if isinstance(outcome, Error):
            self.cancel()
            return self.deliver(renumbered(outcome, first_token))
        replies = self._replies
        if not replies:  # gRPC's thread brought it just as it was cancelled.
            return None
        replies[index] = outcome
        if not all(replies):
            return None
        if whole := joined(replies, at_once=True):  # type: ignore[arg-type]
            return self.deliver(whole)
        return self.send()  # A commit came between its parts.
