"""Decides, once for all hosts, which path serves each bucket. No path is trusted unmeasured.

compile the plausible paths ▶ load ▶ check them ▶ time them ▶ check every program of the winners ▶ adopt

A path that fails any of these is excluded. When none is left, the fault may be the kernel's, so the next hosts try
them all again with the xla kernel.

The rivals are the paths that share `gmm_ep`'s weights and that the cost model puts within twice the best; off TPU, both
exchanges. They are timed on the real mesh, by the slowest host. The interpreter is never timed, and `gmm_tp` is used
only by name, since its weights lie differently.
"""

import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from moe_cluster.errors import ClusterError, Error
from moe_cluster.planning.cost import Path
from moe_cluster.runtime.warmup.host import Candidates, Program, Warmup
from moe_cluster.runtime.warmup.probe import Expected
from moe_cluster.runtime.warmup.tuning_cache import ExclusionCache, TuningCache
from moe_cluster.spec import SOURCES

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_PLAUSIBLE = 2.0  # A path is timed only if its estimate is within this many times the best one.


class Hosts(Protocol):
    async def each(self, method: Callable[Concatenate[Warmup, P], T], *arguments: P.args, **_: P.kwargs) -> list[T]:
        """Calls a method of every host's `Warmup`. Raises an `Error` if one fails, or does not finish in time."""


class HostDied(ClusterError):
    """A host's process or its node has gone."""


class PathFailed(ClusterError):
    """The hosts must be replaced before another try: a collective cannot be cancelled, nor their kernel changed."""


@dataclass
class PathChoices:
    """What warm-up has found out. It outlives a gang, so that a restart neither checks nor times again."""

    chosen: dict[int, tuple[Path, str]] = field(default_factory=dict)  # by bucket, with the reason
    excluded: dict[Path, str] = field(default_factory=dict)  # with the reason
    suspects: set[Path] = field(default_factory=set)  # A host has died once on each of these.
    rejected_kernel: str = ""  # which one and why, once the xla kernel has taken its place
    files: set[ExclusionCache] = field(default_factory=set)  # in which exclusions are kept for later services

    def report(self) -> list[str]:
        paths = [f"{path}: {why}" for path, why in self.excluded.items()]
        return [self.rejected_kernel, *paths] if self.rejected_kernel else paths


async def warm_up(hosts: Hosts, choices: PathChoices, cache_dir: str) -> None:
    candidates, *_ = await hosts.each(Warmup.candidates)
    if choices.chosen:
        if complaint := next(filter(None, await hosts.each(Warmup.compile, _programs(choices.chosen))), None):
            raise ClusterError(f"a program that has served before did not compile: {complaint}")
        await hosts.each(Warmup.load, False)
        await hosts.each(Warmup.adopt, {bucket: path for bucket, (path, _) in choices.chosen.items()})
    else:
        exclusions = ExclusionCache(cache_dir, candidates.key)
        choices.chosen = await _Selection(hosts, choices, candidates, exclusions).run(cache_dir)


def _programs(chosen: Mapping[int, tuple[Path, str]]) -> list[Program]:
    return [Program(bucket, source, path) for bucket, (path, _) in chosen.items() for source in SOURCES]


@dataclass
class _Selection:
    hosts: Hosts
    choices: PathChoices
    candidates: Candidates
    exclusions: ExclusionCache
    expected: dict[int, Expected] = field(default_factory=dict)
    compiled: set[Program] = field(default_factory=set)
    passed: set[Program] = field(default_factory=set)

    async def run(self, cache_dir: str) -> dict[int, tuple[Path, str]]:
        cache = TuningCache(cache_dir, self.candidates.key)
        timings = cache.read()
        self._recall_exclusions()
        while not await self._compile(self._certain_programs(timings)):
            pass
        parts = await self.hosts.each(Warmup.load, True)
        self.expected = {layer: Expected.of(own[layer] for own in parts) for layer in parts[0]}
        while True:  # each turn that does not return has excluded a path
            rivals = {bucket: self._rivals(bucket) for bucket in self.candidates.paths}
            untimed = {
                b: paths for b, paths in rivals.items() if len(paths) > 1 and set(paths) - set(timings.get(b, ()))
            }
            if not await self._check(
                Program(bucket, "router", path) for bucket, paths in untimed.items() for path in paths
            ):
                continue
            for bucket, paths in untimed.items():
                timings[bucket] = await self._time(bucket, paths)
            if untimed:
                cache.write(timings)
            chosen = {bucket: self._choose(bucket, paths, timings.get(bucket, {})) for bucket, paths in rivals.items()}
            if await self._check(_programs(chosen)):
                await self._adopt(chosen)
                return chosen

    def _recall_exclusions(self) -> None:
        """Those of earlier services, unless they would leave nothing to serve with."""
        self.choices.files.add(self.exclusions)
        earlier = {path: why for path, why in self.exclusions.read().items() if path not in self.choices.excluded}
        left = (set(paths) - set(earlier) for paths in self.candidates.paths.values())
        if earlier and (self.candidates.replaceable_kernel or all(left)):
            paths = " and ".join(map(str, earlier))
            log.warning("%s failed at an earlier start; to try again, remove %s", paths, self.exclusions.url)
            self.choices.excluded |= earlier

    async def _adopt(self, chosen: Mapping[int, tuple[Path, str]]) -> None:
        for path in dict.fromkeys(path for path, _ in chosen.values()):
            own = {bucket: path for bucket, (best, _) in chosen.items() if best == path}
            await self._on_path(path, self.hosts.each(Warmup.adopt, own))

    def _certain_programs(self, timings: Mapping[int, Mapping[Path, float]]) -> list[Program]:
        """Those that are needed whatever the timings will be. They come first, so that a failure costs no load."""
        programs = []
        for bucket in self.candidates.paths:
            paths, known = self._rivals(bucket), timings.get(bucket, {})
            if len(paths) == 1 or set(paths) <= set(known):
                programs += _programs({bucket: self._choose(bucket, paths, known)})
            else:
                programs += [Program(bucket, "router", path) for path in paths]
        return programs

    async def _compile(self, programs: Iterable[Program]) -> bool:
        """Returns False as soon as a path does not compile, and excludes that path."""
        due = [program for program in programs if program not in self.compiled]
        for path in dict.fromkeys(path for _, _, path in due):
            own = [program for program in due if program.path == path]
            if complaint := next(filter(None, await self._on_path(path, self.hosts.each(Warmup.compile, own))), None):
                self._exclude(path, f"did not compile: {complaint}")
                return False
            self.compiled.update(own)
        return True

    def _rivals(self, bucket: int) -> list[Path]:
        left = {path: cost for path, cost in self.candidates.paths[bucket].items() if path not in self.choices.excluded}
        if not left:
            raise self._give_up_kernel()
        return [path for path, cost in left.items() if cost <= _PLAUSIBLE * min(left.values())]

    def _give_up_kernel(self) -> ClusterError:
        choices, kernel = self.choices, self.candidates.replaceable_kernel
        reasons = "; ".join(f"{path} {why}" for path, why in choices.excluded.items())
        if kernel:
            choices.rejected_kernel = f"the {kernel} kernel: {reasons}"
            choices.excluded.clear()
            choices.suspects.clear()
            return PathFailed(f"no path passed with the {kernel} kernel, so the slower xla kernel serves: {reasons}")
        for file in choices.files:  # What fails with every kernel tells nothing of any.
            file.remove()
        remedy = "Try another --backend, --exchange or --kernel"
        return ClusterError(f"no path passed the start-up check: {reasons}. {remedy}")

    def _choose(self, bucket: int, paths: list[Path], seconds: Mapping[Path, float]) -> tuple[Path, str]:
        if len(paths) > 1:
            best, second, *_ = sorted(paths, key=seconds.__getitem__)
            return best, f"timed at {1e3 * seconds[best]:.3g} ms, against {1e3 * seconds[second]:.3g} for {second}"
        others = set(self.candidates.paths[bucket]) - {*paths, *self.choices.excluded}
        return paths[0], "by the cost model" if others else "the only candidate"

    async def _time(self, bucket: int, paths: list[Path]) -> dict[Path, float]:
        """A step lasts as long as its slowest host. The paths take turns, and each keeps its best."""
        seconds = dict.fromkeys(paths, math.inf)
        for path in paths * (3 if bucket <= 128 else 1):
            seconds[path] = min(
                seconds[path], max(await self._on_path(path, self.hosts.each(Warmup.time, bucket, path)))
            )
        return seconds

    async def _check(self, programs: Iterable[Program]) -> bool:
        """Returns False as soon as a path fails to compile or gives a wrong answer, and excludes that path."""
        due = [program for program in programs if program not in self.passed]
        if not await self._compile(due):
            return False
        for program in due:
            path = program.path
            by_host = await self._on_path(path, self.hosts.each(Warmup.check, program, self.expected))
            tolerances = self.candidates.tolerances
            if wrong := [error for errors in by_host for layer, error in errors.items() if error > tolerances[layer]]:
                self._exclude(path, f"was wrong by {max(wrong):.2g} of a row's length at {program.bucket} tokens")
                return False
            self.passed.add(program)
        return True

    async def _on_path(self, path: Path, call: Awaitable[T]) -> T:
        """Blames `path` if the call fails."""
        try:
            return await call
        except Error as error:
            # One death may be a preemption. A second on the same path is the path's doing.
            if isinstance(error, HostDied) and path not in self.choices.suspects:
                self.choices.suspects.add(path)
            else:
                self._exclude(path, f"failed: {error}")
            for bucket in self.candidates.paths:
                self._rivals(bucket)  # raises if a restart would have nothing left to try
            raise PathFailed(f"{path} failed: {error}") from error

    def _exclude(self, path: Path, why: str) -> None:
        log.error("%s is out of service: it %s", path, why)
        self.choices.excluded[path] = why
        self.exclusions.add(path, why)
