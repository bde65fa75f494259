"""Owns a gang from outside its JAX group. When any host dies or stalls, all are ended and a new generation starts."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from moe_cluster.actors.gang import Gang
from moe_cluster.actors.gang_spec import GangSpec
from moe_cluster.errors import ClusterError, UnavailableError, one_line
from moe_cluster.planning.layout import ServiceLayout
from moe_cluster.runtime.warmup.autotune import HostDied, PathChoices, PathFailed
from moe_cluster.wire import moe_pb2 as pb
from moe_cluster.wire.steps import Step, StepResult

log = logging.getLogger(__name__)

_PAUSES = (0, 1, 2, 4, 8, 15, 30)  # seconds before each try in a row; the last repeats
_SETTLED_SECONDS = 10  # a gang that is lost sooner, having answered nothing, counts as a failed try
_FIRST_TRIES = 3


class Supervisor:
    """Keeps one replica running. The front-end knows it as a `Replica`."""

    def __init__(self, spec: GangSpec, name: str) -> None:
        self.placements: dict[int, np.ndarray] = {}
        self._spec, self._name = spec, name
        self._state, self._generation, self._last_error = "starting", 0, ""
        self._restarts = self._steps = 0
        self._gang: Gang | None = None
        self._choices = PathChoices()
        self._failed, self._placing = asyncio.Event(), asyncio.Lock()

    @property
    def ready(self) -> bool:
        return self._state == "ready"

    async def start(self) -> ServiceLayout:
        """Only a lost host is tried again: any other failure of a first gang is a mistake, to be seen at once."""
        tries = 0
        while True:
            tries += 1
            try:
                return await self._start_gang()
            except (HostDied, UnavailableError) as error:
                if tries == _FIRST_TRIES:
                    raise ClusterError(f"the hosts were lost in {tries} starts in a row; lastly, {error}") from None
                self._note(error, "could not start")
                await asyncio.sleep(_PAUSES[tries])

    async def keep_running(self, on_change: Callable[[], Awaitable[None]]) -> None:
        tries = 0
        while True:
            since, steps = time.monotonic(), self._steps
            await self._failed.wait()
            await on_change()
            if self._steps > steps or time.monotonic() - since > _SETTLED_SECONDS:
                tries = 0
            while not self.ready:
                await asyncio.sleep(_PAUSES[min(tries, len(_PAUSES) - 1)])
                tries += 1
                try:
                    await self._start_gang()
                except Exception as error:  # Ray's own too: the next try may well work
                    self._note(error, "could not start")
            await on_change()

    def run(self, step: Step, arrays: Sequence[np.ndarray]) -> asyncio.Future[StepResult]:
        assert self._gang
        result = self._gang.run(step, arrays)
        result.add_done_callback(self._count)
        return result

    async def place(self, layer: int, placement: np.ndarray) -> None:
        async with self._placing:
            while (gang := self._gang) and self.ready:
                try:
                    return await gang.place(layer, placement)
                except UnavailableError as error:
                    self._fail(gang, str(error))
            self.placements = self.placements | {layer: placement}  # a gang on its way up catches up before it serves

    async def trace(self, until: Callable[[], Awaitable[None]]) -> list[bytes]:
        assert self._gang
        return await self._gang.trace(until)

    def status(self) -> pb.Replica:
        status = pb.Replica(
            name=self._gang_name,
            state=self._state,
            generation=self._generation,
            last_error=self._last_error,
            restarts=self._restarts,
            steps=self._steps,
            excluded=[f"{path}: {why}" for path, why in self._choices.excluded.items()],
        )
        for bucket, (path, reason) in self._choices.chosen.items():
            status.paths.add(bucket=bucket, backend=path.backend, exchange=path.exchange, reason=reason)
        if self._gang:
            status.MergeFrom(self._gang.status)
            for rank, vitals in self._gang.channel.vitals.items() if self._gang.channel else ():
                status.hosts[rank].MergeFrom(pb.Host(**vitals._asdict()))
        return status

    def stop(self) -> None:
        self._state = "stopped"
        if self._gang:
            self._gang.end("the service is stopping")

    @property
    def _gang_name(self) -> str:
        return f"{self._name}-generation{self._generation}"

    async def _start_gang(self) -> ServiceLayout:
        while True:
            self._generation += 1
            self._gang = gang = Gang(self._spec, self._gang_name, self._fail)
            try:
                layout = await gang.start(self._choices, self.placements)
                while behind := [n for n, wanted in self.placements.items() if gang.placements.get(n) is not wanted]:
                    await gang.place(behind[0], self.placements[behind[0]])
                if gang.channel is None:
                    raise HostDied("a host died as the gang became ready")
            except BaseException as error:
                gang.end("the hosts could not start")
                if not isinstance(error, PathFailed):
                    raise
                self._note(error, "could not start")  # and the next generation may do without that path
            else:
                self._failed.clear()
                self._state, self.placements = "ready", gang.placements
                log.info("%s is ready, with kernel %s", self._gang_name, gang.status.kernel)
                return layout

    def _fail(self, gang: Gang | None, reason: str) -> None:
        """News of an earlier generation is ignored."""
        if gang is None or gang is not self._gang or gang.channel is None:
            return
        if self.ready:
            self._state, self._restarts = "restarting", self._restarts + 1
            self._note(reason, "has failed")
            self._failed.set()
        gang.end(reason)

    def _note(self, error: object, what: str) -> None:
        self._last_error = one_line(error)
        log.error("%s %s: %s", self._gang_name, what, self._last_error)

    def _count(self, result: asyncio.Future[StepResult]) -> None:
        self._steps += not (result.cancelled() or result.exception())
