"""A request that an ingress has accepted, and what takes it from there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from moe_cluster.calls import Call
from moe_cluster.errors import Error
from moe_cluster.wire.direct import Envelope, Reply

RESTARTING = "the hosts are restarting"


@dataclass(eq=False, slots=True)
class Job:
    id: int  # on its connection
    call: Call
    envelope: Envelope
    arrived: float
    deadline: float
    finish: Callable[["Job", Reply | Error], None]  # From any thread. Only the first call counts.
    on_step: Callable[[bool], object] | None = None  # It is told True as each of its steps begins, and False after.
    unread_seconds: float = 0  # for which it may have waited before it arrived, while this process stood still
    done: bool = False


class Executor(Protocol):
    """Where an ingress puts its jobs: the relay at the front-end, and the engine on a host. Any thread may call it."""

    @property
    def ready(self) -> bool: ...

    def add(self, job: Job, more: bool = False) -> None:
        """With `more`, the caller is about to add another, which could share this one's step."""

    def withdraw(self, job: Job) -> None:
        """Drops whatever of the job is not yet in a step."""
