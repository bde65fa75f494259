"""What each client holds of an ingress, from a request's arrival until its reply has been sent.

A call's token and count are checked before its message is read, and its sizes before any tensor is copied. When a
stream is evicted, the reply that gRPC is already sending stays in memory, and counts against that client alone.
"""

import asyncio
import math
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Protocol

from moe_cluster.calls import REQUEST_OVERHEAD, Limits
from moe_cluster.errors import ResourceExhaustedError, UnavailableError

_STALL_SECONDS = 0.5
_ARRIVAL_SECONDS = 30.0  # for which a request may stall on its way in, while no other client needs its room
_SEARCH_SECONDS = 0.02  # between two searches for room, since an overload would make one for every request


class Holder(Protocol):
    """A connection or a call. It holds leases for as long as its peer is slow to read or write."""

    client: int

    @property
    def address(self) -> str:
        """Of its peer, for the log."""

    def stalled_seconds(self, now: float) -> float: ...

    def evict(self) -> None:
        """From any thread: makes it drop what is in transit, soon."""


@dataclass(eq=False, slots=True)
class Account:
    requests: int = 0
    streams: int = 0
    bytes: int = 0
    # gRPC tells a message's size only once it is in, so few of one client's may be on their way in.
    receiving: asyncio.Semaphore | None = None


@dataclass(eq=False, slots=True)
class Lease:
    """One request's share of the queue."""

    holder: Holder
    account: Account
    deadline: float
    bytes: int = 0
    in_transit: bool = True  # The request is arriving, or its reply is leaving.


class Admission:
    def __init__(self, limits: Limits) -> None:
        self.draining = False
        self.bytes = 0
        self._limits = limits
        self._accounts: defaultdict[int, Account] = defaultdict(Account)
        self._leases: set[Lease] = set()  # An evicted one is not here, and counts against its own client alone.
        self._searched_at = -math.inf
        self._lock = threading.Lock()

    @property
    def requests(self) -> int:
        return len(self._leases)

    def admit(self, holder: Holder, size: int = 0) -> Lease:
        """Every lease must be released."""
        if self.draining:
            raise UnavailableError("the service is stopping")
        most, size = self._limits.max_client_requests, size + REQUEST_OVERHEAD
        with self._lock:
            account = self._accounts.get(holder.client) or Account()
            if account.requests >= most:
                raise ResourceExhaustedError(f"this client has {most} requests in flight, which is max_client_requests")
            lease = Lease(holder, account, time.monotonic() + _ARRIVAL_SECONDS)
            self._take_room(lease, size)
            self._accounts[holder.client] = account
            account.requests += 1
            self._leases.add(lease)
            self.bytes += size
        return lease

    def charge(self, lease: Lease, size: int) -> None:
        """For bytes that were not known when it was admitted."""
        with self._lock:
            self._take_room(lease, size)
            self.bytes += size if lease in self._leases else 0

    def release(self, lease: Lease) -> None:
        with self._lock:
            self._write_off(lease)
            lease.account.bytes -= lease.bytes
            lease.account.requests -= 1
            self._forget_if_idle(lease.holder.client)

    def open_stream(self, client: int) -> None:
        most = self._limits.max_client_streams
        with self._lock:
            account = self._accounts[client]
            if account.streams >= most:
                raise ResourceExhaustedError(f"this client has {most} streams open, which is max_client_streams")
            account.streams += 1

    def close_stream(self, client: int) -> None:
        with self._lock:
            self._accounts[client].streams -= 1
            self._forget_if_idle(client)

    def evict_expired(self, now: float) -> None:
        with self._lock:
            for holder, leases in self._stalled(now).items():
                if all(lease.deadline < now for lease in leases):
                    self._evict(holder, leases)

    def _take_room(self, lease: Lease, size: int) -> None:
        """A client may hold as much as is left: one alone gets half, two a third each, and a newcomer finds room."""
        most, others = self._limits.max_queued_bytes, lease.account.bytes - lease.bytes
        if others + size > most - self.bytes:
            limit = f"max_queued_bytes is {most}"
            if lease.bytes + size > most:
                needs = f"it needs {lease.bytes + size} bytes of the queue, and {limit}"
                raise ResourceExhaustedError(f"the request is too large: {needs}; send fewer tokens at a time")
            self._evict_stalled(but=lease.holder.client)
            if size > most - self.bytes:
                raise ResourceExhaustedError(f"the queue is full ({limit}); retry soon")
            if others + size > most - self.bytes:
                raise ResourceExhaustedError(f"this client has its share of the queue ({limit}); wait for its replies")
        lease.bytes += size
        lease.account.bytes += size

    def _evict_stalled(self, but: int) -> None:
        now = time.monotonic()
        if now - self._searched_at > _SEARCH_SECONDS:
            self._searched_at = now
            for holder, leases in self._stalled(now).items():
                if holder.client != but:
                    self._evict(holder, leases)

    def _stalled(self, now: float) -> dict[Holder, list[Lease]]:
        in_transit = defaultdict(list)
        for lease in self._leases:
            if lease.in_transit:
                in_transit[lease.holder].append(lease)
        return {holder: held for holder, held in in_transit.items() if holder.stalled_seconds(now) > _STALL_SECONDS}

    def _evict(self, holder: Holder, leases: list[Lease]) -> None:
        for lease in leases:
            self._write_off(lease)
        holder.evict()

    def _write_off(self, lease: Lease) -> None:
        if lease in self._leases:
            self._leases.remove(lease)
            self.bytes -= lease.bytes

    def _forget_if_idle(self, client: int) -> None:
        account = self._accounts[client]
        if not (account.requests or account.streams):
            del self._accounts[client]
