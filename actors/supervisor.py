"""Owns a gang from outside its JAX group. When any host dies or stalls, all are ended and a new generation starts."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from moe_cluster.actors.gang import Gang
from moe_cluster.actors.gang_spec import GangSpec
from moe_cluster.commissioning import PathFailed, Verdicts
from moe_cluster.errors import UnavailableError
from moe_cluster.serving.replica import Geometry
from moe_cluster.steps import Step

log = logging.getLogger(__name__)

_PAUSES = (0, 1, 2, 4, 8, 15, 30)  # seconds before each try in a row; the last repeats


class Supervisor:
    """A `Replica`."""

    def __init__(self, spec: GangSpec) -> None:
        self._spec = spec
        self._state, self._generation, self._last_error = "starting", 0, ""
        self._gang: Gang | None = None
        self._verdicts = Verdicts()
        self._failed = asyncio.Event()

    async def start(self) -> Geometry:
        """One try: a first gang's failure is most likely a mistake, which someone should see at once."""
        while True:
            self._generation += 1
            self._failed.clear()
            self._gang = Gang(self._spec, self._generation, self._fail)
            try:
                geometry = await self._gang.start(self._verdicts)
            except BaseException as error:
                self._gang.end("the hosts could not start")
                if not isinstance(error, PathFailed):
                    raise
                self._last_error = str(error)  # and the next generation does without that path
            else:
                self._state = "ready"
                return geometry

    async def keep_running(self, set_ready: Callable[[bool], Awaitable[None]]) -> None:
        while True:
            await self._failed.wait()
            await set_ready(False)
            tries = 0
            while self._state != "ready":
                await asyncio.sleep(_PAUSES[min(tries, len(_PAUSES) - 1)])
                tries += 1
                try:
                    await self.start()
                except Exception as error:  # Ray's own too: the next try may well work
                    self._last_error = str(error)
                    log.error("generation %d could not start: %s", self._generation, error)
            log.info("generation %d is ready", self._generation)
            await set_ready(True)

    async def run(self, step: Step, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        if self._gang is None or self._gang.channel is None:
            raise UnavailableError(self._why_unavailable())
        return await self._gang.channel.run(step, arrays)

    def status(self) -> dict[str, Any]:
        fields = {"state": self._state, "generation": self._generation, "last_error": self._last_error}
        if self._gang is None:
            return fields
        compiles = self._gang.channel.compiles if self._gang.channel else {}
        hosts = [host | {"compiles": compiles.get(host["rank"], host.get("compiles", 0))} for host in self._gang.hosts]
        return fields | self._gang.engine_status | self._verdicts.status() | {"hosts": hosts}

    def stop(self) -> None:
        self._state = "stopped"
        if self._gang:
            self._gang.end("the service is stopping")

    def _fail(self, reason: str) -> None:
        if self._state != "ready" or self._gang is None:
            return
        log.error("generation %d has failed: %s", self._generation, reason)
        self._state, self._last_error = "restarting", reason
        self._gang.end(self._why_unavailable())
        self._failed.set()

    def _why_unavailable(self) -> str:
        return f"the hosts are {self._state}" + (f" ({self._last_error})" if self._last_error else "")
