"""A client's addresses as one model: which of them hold a layer, and whose turn it is."""

import asyncio
import itertools
import logging
import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from moe_cluster.calls import Description, digest_model, successors
from moe_cluster.client.sameness import can_tell, services_differ
from moe_cluster.client.settings import Dialing
from moe_cluster.client.turns import Turns
from moe_cluster.client.upstream import Upstream
from moe_cluster.client.versions import Versions
from moe_cluster.errors import ConfigError, UnavailableError
from moe_cluster.wire.passes import Passes

log = logging.getLogger(__name__)

_STRAGGLER_SECONDS = 1.0  # for which the other addresses are awaited, once one has answered


class Pool:
    def __init__(self, dialing: Dialing, versions: Versions, passes: Passes) -> None:
        self.upstreams = [Upstream(address, dialing) for address in dialing.addresses]
        self.turns = Turns(random.randrange(len(self.upstreams)))
        self.successors: dict[int, int] = {}
        self.passes = passes
        self._versions = versions
        self._checked: list[Description] = []  # those that were last seen to agree
        self._untold: set[tuple[str, str]] = set()  # pairs of addresses that cannot be compared

    def pick(self, turn: int, layer: int | None = None) -> tuple[Upstream, int] | None:
        """One that is known to hold the layer, passing over those that have just failed; and a turn among its gangs."""
        holders = self.upstreams if layer is None else [one for one in self.upstreams if layer in one.layers]
        if len(holders) < 2:
            return (holders[0], turn) if holders else None
        now = time.monotonic()
        good = [one for one in holders if one.shunned_until <= now] or [min(holders, key=lambda u: u.shunned_until)]
        return good[turn % len(good)], turn // len(good)

    def is_ready(self, upstream: Upstream) -> bool:
        """Whether a request can go there without anything being asked or checked first."""
        return upstream.fresh_until > time.monotonic() and any(upstream.description is seen for seen in self._checked)

    async def holder(self, layer: int, turn: int) -> tuple[Upstream, int]:
        """A ready one. Raises `InvalidArgumentError` only if every address has said that it lacks the layer."""
        if not self._checked or (picked := self.pick(turn, layer)) is None:
            failures = await some_of([one.connect() for one in self.upstreams])
            whole = await self.describe()
            if (picked := self.pick(turn, layer)) is None:
                if failures:
                    raise UnavailableError(f"no address that answers has layer {layer}; {failures[0]}")
                whole.layer(layer)
        assert picked
        now = time.monotonic()
        for one in self.upstreams:  # Those that were down at first are asked again, and nobody waits for them.
            if one.description is None and one.shunned_until <= now:
                one.connect()
        if not picked[0].fresh_until or picked[0].description is None:
            await asyncio.shield(picked[0].connect())
        elif picked[0].fresh_until <= now:
            picked[0].connect()  # The old offer serves meanwhile.
        if not self.is_ready(picked[0]):
            (await self.describe()).layer(layer)
        if layer not in picked[0].layers:
            raise UnavailableError(f"{picked[0].address} no longer has layer {layer}")
        return picked

    async def refresh(self) -> None:
        """Asks every address what it serves. One that does not answer is no longer known."""
        tasks = [asyncio.create_task(one.describe()) for one in self.upstreams]
        try:
            await some_of(tasks)
            for one, task in zip(self.upstreams, tasks, strict=True):
                if not task.done() or task.exception():
                    one.description = None
        finally:
            for task in tasks:
                task.cancel()

    async def describe(self) -> Description:
        """What the addresses that have answered serve between them. Refuses different models."""
        is_fresh = False
        while difference := self._difference():  # What is known of one may be from before an update of them all.
            is_updating = any(one.description and one.description.updating for one in self.upstreams)
            if is_fresh and not is_updating:
                raise ConfigError(f"{difference}; `update` them together, or leave one out")
            await asyncio.sleep(0.01 if is_updating else 0)
            await self.refresh()
            is_fresh = not is_updating
        known = self._known()
        if not known:
            raise UnavailableError("no address has said what it serves")
        by_number = {info.layer: info for description in reversed(known.values()) for info in description.layers}
        layers = tuple(by_number[number] for number in sorted(by_number))
        whole = replace(next(iter(known.values())), layers=layers)
        if len(known) > 1:
            samples = {one.name: one for description in reversed(known.values()) for one in description.origin.samples}
            digest = digest_model({info.layer: info.weights_digest for info in layers})
            whole = replace(whole, model_digest=digest, origin=replace(whole.origin, samples=tuple(samples.values())))
        self._versions.note(whole)
        self._versions.agree({address: description.version for address, description in known.items()})
        self.successors = successors(sorted(by_number))
        self.passes.set_layers(sorted(by_number))
        self._checked = list(known.values())
        return whole

    def _known(self) -> dict[str, Description]:
        return {one.address: one.description for one in self.upstreams if one.description}

    def _difference(self) -> str:
        for (here, one), (there, other) in itertools.combinations(self._known().items(), 2):
            if how := services_differ(one, other):
                return f"{here} serves {one.model} and {there} serves {other.model}, which are different models: {how}"
            if not can_tell(one, other) and (here, there) not in self._untold:
                self._untold.add((here, there))
                log.warning("%s and %s have no file in common, so nothing shows that they hold one model", here, there)
        return ""


async def some_of(tasks: Sequence[asyncio.Task[Any]]) -> list[BaseException]:
    """Waits for all, but not for long once one has succeeded. Returns the failures, or raises if none succeeded."""
    pending: Iterable[asyncio.Task[Any]] = tasks

    def failure(task: asyncio.Task[Any]) -> BaseException | None:
        return (
            UnavailableError("an address has not answered") if not task.done() or task.cancelled() else task.exception()
        )

    while pending and all(map(failure, tasks)):
        _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
    if pending:
        await asyncio.wait(pending, timeout=_STRAGGLER_SECONDS)
    failures = [error for error in map(failure, tasks) if error]
    lasting = [error for error in failures if not isinstance(error, UnavailableError | TimeoutError)]
    if lasting or len(failures) == len(tasks):
        raise (lasting or failures)[0]
    return failures
