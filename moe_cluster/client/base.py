"""What the blocking and the asyncio client share: their settings, and a core for each process that uses them."""

import os
import weakref
from collections.abc import Sequence

from moe_cluster.client.attempts import Attempts
from moe_cluster.client.core import Core
from moe_cluster.client.settings import CLOSED, DEFAULT_TIMEOUT, Dialing, Transport
from moe_cluster.client.versions import Versions
from moe_cluster.errors import CancelledError
from moe_cluster.transport.credentials import Tls

_OF_PARENTS: list[Core] = []  # Freeing these in a forked child would disturb connections that are still its parent's.


class BaseClient:
    def __init__(
        self,
        address: str | Sequence[str],
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        token: str | None = None,
        tls: Tls | None = None,
        retries: bool = True,
        fp8: bool = False,
        transport: Transport = "auto",
        pin: bool = False,
    ) -> None:
        """`address` is `HOST:PORT`, or several services of one model, in a list or with commas between them.

        `timeout` is the seconds that a call may take, unless it has its own. Within them, a call that finds its
        server unavailable is tried again, unless `retries` is off. With `fp8`, rows travel both ways rounded to it.
        `transport` is `grpc`, `direct`, or `auto` for the direct one if it can be reached. With `pin`, only the weights
        that the client saw first may answer it.
        """
        dialing = Dialing.of(address, token, tls, transport)
        self.address, self.timeout, self.retries, self.fp8 = ",".join(dialing.addresses), timeout, retries, fp8
        self._first_core = Core(dialing, Versions(pin))
        self._cores = {os.getpid(): self._first_core}
        self._closed = False
        weakref.finalize(self, self._on_drop, self._cores).atexit = False

    @property
    def pinned(self) -> bool:
        return self._first_core.versions.pinned

    @property
    def pinned_digest(self) -> str:
        """The `model_digest` that it accepts, once it is pinned and has seen one. It asks no service."""
        return self._first_core.versions.pinned_digest

    def _begin(self, timeout: float | None = None) -> tuple[Core, Attempts]:
        if self._closed:
            raise CancelledError(CLOSED)
        core = self._cores.get(pid := os.getpid()) or self._cores.setdefault(pid, self._first_core.successor())
        return core, Attempts(self.timeout if timeout is None else timeout, len(core.dialing.addresses), self.retries)

    @staticmethod
    def _on_drop(cores: dict[int, Core]) -> None:
        _OF_PARENTS.extend(core for pid, core in cores.items() if pid != os.getpid())
