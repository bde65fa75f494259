"""What each client holds of an ingress, from a request's arrival until its reply has been sent."""

import asyncio
import time
from dataclasses import dataclass
from typing import Protocol

from moe_cluster.calls import Limits
from moe_cluster.errors import ResourceExhaustedError, UnavailableError

REQUEST_OVERHEAD = 2048  # bytes of bookkeeping, so that tiny requests are bounded too
_STALL_SECONDS = 0.5
_SWEEP_SECONDS = 0.5


@dataclass(eq=False, slots=True)
class Account:
    requests: int = 0
    streams: int = 0
    bytes: int = 0
    # gRPC tells a message's size only once it is in, so few of one client's may be on their way in.
    receiving: asyncio.Semaphore | None = None


@dataclass(eq=False, slots=True)
class Ticket:
    client: int
    account: Account
    bytes: int = 0
    written_off: bool = False


class Holder(Protocol):
    """A connection or a call that holds tickets for as long as its peer is slow to read or write."""

    client: int
    deadline: float  # of its last request

    def stalled_seconds(self, now: float) -> float: ...

    def evict(self) -> None:
        """Gives back what it holds."""


class Admission:
    def __init__(self, limits: Limits) -> None:
        self.draining = False
        self.bytes = self.requests = 0
        self._limits = limits
        self._accounts: dict[int, Account] = {}
        self._holders: set[Holder] = set()
        self._sweeping = False

    def admit(self, client: int) -> Ticket:
        """Every ticket must be released."""
        if self.draining:
            raise UnavailableError("the service is stopping")
        account, most = self._account(client), self._limits.max_client_requests
        if account.requests >= most:
            raise ResourceExhaustedError(f"this client has {most} requests in flight, which is max_client_requests")
        account.requests += 1
        self.requests += 1
        return Ticket(client, account)

    def charge(self, ticket: Ticket, size: int) -> None:
        """A client may hold as much as is left: one alone gets half, two a third each, and a newcomer finds room."""
        most, others = self._limits.max_queued_bytes, ticket.account.bytes - ticket.bytes
        if others + size > most - self.bytes:
            if ticket.bytes + size > most:
                needs = f"it needs {ticket.bytes + size} bytes of the queue, and max_queued_bytes is {most}"
                raise ResourceExhaustedError(f"the request is too large: {needs}; send fewer tokens at a time")
            self._evict_stalled(spare=ticket.client)
            if size > most - self.bytes:
                raise ResourceExhaustedError(f"the queue is full (max_queued_bytes is {most}); retry soon")
            if others + size > most - self.bytes:
                raise ResourceExhaustedError(
                    f"this client has its share of the queue (max_queued_bytes is {most}); wait for its replies"
                )
        ticket.bytes += size
        ticket.account.bytes += size
        self.bytes += size

    def write_off(self, ticket: Ticket) -> None:
        """From now on it counts against its own client alone. gRPC cannot take back a reply that it is sending."""
        if not ticket.written_off:
            ticket.written_off = True
            self.bytes -= ticket.bytes
            self.requests -= 1

    def release(self, ticket: Ticket) -> None:
        self.write_off(ticket)
        ticket.account.bytes -= ticket.bytes
        ticket.account.requests -= 1
        self._forget_if_idle(ticket.client)

    def open_stream(self, client: int) -> None:
        account, most = self._account(client), self._limits.max_client_streams
        if account.streams >= most:
            raise ResourceExhaustedError(f"this client has {most} streams open, which is max_client_streams")
        account.streams += 1

    def close_stream(self, client: int) -> None:
        self._accounts[client].streams -= 1
        self._forget_if_idle(client)

    def watch(self, holder: Holder) -> None:
        """Once it stalls, it is evicted when its deadlines have passed, or when another client needs the room."""
        self._holders.add(holder)
        if not self._sweeping:
            self._sweeping = True
            asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def unwatch(self, holder: Holder) -> None:
        self._holders.discard(holder)

    def _evict_stalled(self, spare: int) -> None:
        now = time.monotonic()
        for holder in [h for h in self._holders if h.client != spare and h.stalled_seconds(now) > _STALL_SECONDS]:
            holder.evict()

    def _sweep(self) -> None:
        now = time.monotonic()
        for holder in [h for h in self._holders if h.deadline < now and h.stalled_seconds(now) > _STALL_SECONDS]:
            holder.evict()
        self._sweeping = bool(self._holders)
        if self._sweeping:
            asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _account(self, client: int) -> Account:
        return self._accounts.get(client) or self._accounts.setdefault(client, Account())

    def _forget_if_idle(self, client: int) -> None:
        if not ((account := self._accounts[client]).requests or account.streams):
            del self._accounts[client]
