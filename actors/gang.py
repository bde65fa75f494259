"""One generation of hosts: started together, and ended together."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from tqdm import tqdm

from moe_cluster.actors.channel import FrontEnd
from moe_cluster.actors.gang_spec import GangSpec
from moe_cluster.actors.host import Host
from moe_cluster.actors.jax_group import Group
from moe_cluster.actors.reservation import Reservation, reserve
from moe_cluster.commissioning import HostDied, Verdicts, commission
from moe_cluster.errors import ClusterError, Error
from moe_cluster.serving.replica import Geometry

_HOST_ENVIRONMENT = {
    "RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS": "1",  # an actor has its whole host
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    "RAY_worker_niceness": "0",  # not Ray's 15: every client waits for these processes
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
}
_STAGES = {
    "load": "loading layers",
    "prospects": "planning",
    "compile": "compiling",
    "check": "checking",
    "time": "timing",
    "adopt": "warming up",
}


class Gang:
    def __init__(self, spec: GangSpec, generation: int, on_failure: Callable[[str], None]) -> None:
        self.hosts: list[dict[str, Any]] = []  # for `status`
        self.engine_status: dict[str, Any] = {}
        self.channel: FrontEnd | None = None
        self._spec, self._on_failure = spec, on_failure
        self._leader = spec.process_ids.index(0) if spec.process_ids else 0  # the rank of JAX's process 0
        self._name = f"moe-{secrets.token_hex(3)}-generation{generation}"
        self._reservation: Reservation | None = None
        self._actors: list[Any] = []
        self._watchers: list[asyncio.Task[None]] = []

    async def start(self, verdicts: Verdicts) -> Geometry:
        spec = self._spec
        self._reservation = await reserve(spec.hosts, self._name, spec.start_timeout)
        self._actors = [self._spawn(rank, self._reservation) for rank in range(len(self._reservation.environments))]
        introductions = await self._each("starting", lambda rank, host: host.introduce.remote())
        self.hosts = [{"rank": rank, **fields} for rank, fields in enumerate(introductions)]
        await self._join()

        neighbours, model = Counter(host["address"] for host in self.hosts), ray.put(spec.model)
        options = [replace(spec.engine, hosts_on_machine=neighbours[host["address"]]) for host in self.hosts]
        geometry, *_ = await self._each("planning", lambda rank, host: host.plan.remote(model, options[rank]))
        await commission(self, verdicts, spec.cache_dir)

        reports = await self._each("reporting", lambda rank, host: host.describe.remote())
        self.hosts = [host | own for host, (own, _) in zip(self.hosts, reports, strict=True)]
        self.engine_status = reports[0][1]
        key = secrets.token_hex(16).encode()
        endpoints = await self._each("connecting", lambda rank, host: host.open_channel.remote(key))
        self.hosts = [host | {"channel": end.address} for host, end in zip(self.hosts, endpoints, strict=True)]
        self.channel = FrontEnd(endpoints, key, spec.step_timeout, self._on_failure)
        self._watchers = [asyncio.create_task(self._watch(rank)) for rank in range(len(self._actors))]
        return geometry

    async def trial(self, method: str, *arguments: Any) -> list[Any]:
        def call(rank: int, host: Any) -> Any:
            return host.trial.remote(method, *arguments)

        if method == "compile" and len({host["address"] for host in self.hosts}) == 1:
            # On one machine the others would only compete with the host that fills the cache.
            await self._each(_STAGES[method], call, ranks=[self._leader])
        limit = self._spec.step_timeout
        try:
            async with asyncio.timeout({"check": limit, "time": 3 * limit}.get(method)):
                return await self._each(_STAGES[method], call)
        except TimeoutError:
            raise ClusterError(f"a step of the probe overran {limit:g} s") from None

    def end(self, reason: str) -> None:
        """By force: JAX's own shutdown waits for peers that may be gone."""
        for watcher in self._watchers:
            watcher.cancel()
        if self.channel:
            self.channel.close(reason)
        while self._actors:
            ray.kill(self._actors.pop())
        if self._reservation:
            self._reservation.release()
        self.channel = self._reservation = None

    def _spawn(self, rank: int, reservation: Reservation) -> Any:
        name, bundle = f"{self._name}-rank{rank}", reservation.group.bundle_specs[rank]
        environment = _HOST_ENVIRONMENT | reservation.environments[rank]
        choices = self._spec.engine.choices
        if self._spec.platform == "cpu" and (choices.backend == "fused_ep" or choices.kernel == "pallas"):
            environment["PJRT_NPROC"] = str(2 * self._spec.cpu_devices)  # threads: with fewer, the interpreter hangs
        options = {
            "name": name,
            "max_restarts": 0,  # never alone
            "max_concurrency": 2,
            "num_cpus": bundle["CPU"],
            "resources": {"TPU": bundle["TPU"]} if "TPU" in bundle else {},
            "runtime_env": {"env_vars": environment},
            "scheduling_strategy": PlacementGroupSchedulingStrategy(reservation.group, rank),
        }
        return ray.remote(Host).options(**options).remote(name)

    async def _join(self) -> None:
        spec, size = self._spec, len(self._actors)
        ids = spec.process_ids or tuple(range(size))
        coordinator = await _on_host(self._leader, "starting", self._actors[self._leader].free_address.remote())
        group = Group(coordinator, size, spec.platform, spec.cpu_devices, spec.cache_dir, spec.start_timeout)
        await self._each("joining the mesh", lambda rank, host: host.join.remote(group, ids[rank]))

    async def _each(
        self, stage: str, call: Callable[[int, Any], Awaitable[Any]], ranks: Sequence[int] = ()
    ) -> list[Any]:
        """Runs a stage on `ranks`, by default every host, and fails as soon as one does."""
        ranks = ranks or range(len(self._actors))
        work: asyncio.Future[Any] = asyncio.gather(
            *(_on_host(rank, stage, call(rank, self._actors[rank])) for rank in ranks)
        )
        follower = asyncio.create_task(_follow(stage, self._actors, self._spec.start_timeout))
        try:
            await asyncio.wait([work, follower], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                follower.result()
            return work.result()
        finally:
            for task in (work, follower):
                task.cancel()
            await asyncio.gather(work, follower, return_exceptions=True)

    async def _watch(self, rank: int) -> None:
        try:
            await _on_host(rank, "serving", self._actors[rank].serve.remote())
        except Error as error:
            self._on_failure(str(error))


async def _follow(stage: str, actors: Sequence[Any], patience: float) -> None:
    """Shows a stage's progress, and raises once it has made none for `patience` seconds."""
    seen: list[tuple[int, int, int]] = []
    with tqdm(desc=stage, delay=1, mininterval=0.5, leave=False, bar_format="{desc}: {n}/{total} [{elapsed}]") as bar:
        try:
            async with asyncio.timeout(patience) as stall:
                while True:
                    await asyncio.sleep(0.25)
                    now = await asyncio.gather(
                        *(_on_host(rank, stage, a.progress.remote()) for rank, a in enumerate(actors))
                    )
                    if now != seen:
                        stall.reschedule(asyncio.get_running_loop().time() + patience)
                    seen = now
                    if running := [counts for counts in now if counts[1]]:
                        done, bar.total, _ = min(running)
                        bar.update(done - bar.n)
        except TimeoutError:
            raise ClusterError(f"the hosts made no progress {stage} for {patience:g} s; see --start-timeout") from None


async def _on_host(rank: int, stage: str, call: Awaitable[Any]) -> Any:
    try:
        return await call
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, Error):
            raise error.cause from None
        cause = " ".join(f"{type(error.cause).__name__}: {error.cause}".split())
        raise ClusterError(f"host {rank} failed while {stage}: {cause}") from error
    except ray.exceptions.RayError as error:
        raise HostDied(f"host {rank} died while {stage}; its last words, if any, are in the log") from error
