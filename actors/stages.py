"""Runs one stage of a gang's start on its hosts, and tells a lost host from a stage that has failed."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

from moe_cluster.actors.accelerators import DeviceBusy
from moe_cluster.actors.gang_spec import GangSpec
from moe_cluster.actors.host import Host, Progress
from moe_cluster.actors.remote import RemoteHost
from moe_cluster.errors import ClusterError
from moe_cluster.runtime.warmup.autotune import HostDied

log = logging.getLogger(__name__)

T = TypeVar("T")

_LOG_SECONDS = 5.0  # between lines of progress, where there is no terminal to draw a bar on
_LEAST_SILENCE = 10.0  # seconds: an import or a compile can hold a healthy host's interpreter for a few


class Stages:
    def __init__(self, name: str, hosts: Sequence[RemoteHost], spec: GangSpec) -> None:
        self._name, self._hosts, self._spec = name, hosts, spec
        self._logged_at = -math.inf

    async def run(self, stage: str, calls: Iterable[Awaitable[T]]) -> list[T]:
        """Waits for the hosts' calls, and fails as soon as one does."""
        work: asyncio.Future[Any] = asyncio.gather(*calls)
        follower = asyncio.create_task(self._follow(stage))
        try:
            await asyncio.wait([work, follower], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                follower.result()
            if work.exception() and not isinstance(work.exception(), HostDied | DeviceBusy):
                await self.require_all_alive(stage)  # a survivor's broken collective is often the first news
            return work.result()
        finally:
            for task in (work, follower):
                task.cancel()
            await asyncio.gather(work, follower, return_exceptions=True)

    async def require_all_alive(self, stage: str) -> list[Progress]:
        """Returns each host's progress. A host answers on a thread of its own, so silence means that it is frozen."""
        spec = self._spec
        # Until then a host may not exist yet, or be inside its accelerator's driver.
        may_be_silent = stage == "starting" or (stage == "joining the mesh" and spec.platform != "cpu")
        seconds = spec.start_timeout if may_be_silent else max(spec.step_timeout, _LEAST_SILENCE)

        async def ask(host: RemoteHost) -> Progress:
            try:
                async with asyncio.timeout(seconds):
                    return await host.call(stage, Host.progress)
            except TimeoutError:
                raise HostDied(f"host {host.rank} was silent for {seconds:g} s while {stage}") from None

        return await asyncio.gather(*map(ask, self._hosts))

    async def _follow(self, stage: str) -> None:
        """Shows a stage's progress, and raises once it has made none for too long."""
        seen, patience = None, self._spec.start_timeout
        layout = "{desc}: {n}/{total} [{elapsed}]"
        hidden = None if log.isEnabledFor(logging.INFO) else True
        with tqdm(desc=stage, delay=1, mininterval=0.5, leave=False, bar_format=layout, disable=hidden) as bar:
            try:
                async with asyncio.timeout(patience) as stall:
                    while True:
                        await asyncio.sleep(0.25)
                        if (now := await self.require_all_alive(stage)) != seen:
                            stall.reschedule(asyncio.get_running_loop().time() + patience)
                        seen = now
                        if running := [counts for counts in now if counts.total]:
                            done, bar.total, _ = min(running)
                            bar.update(done - bar.n)
                        if bar.disable and time.monotonic() - self._logged_at > _LOG_SECONDS:
                            self._logged_at = time.monotonic()
                            log.info("%s: %s%s", self._name, stage, f", {done} of {bar.total}" if running else "")
            except TimeoutError:
                raise ClusterError(
                    f"the hosts made no progress {stage} for {patience:g} s; see --start-timeout"
                ) from None
