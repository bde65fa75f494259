"""A client's addresses as one model: which of them hold a layer, and whose turn it is."""

import asyncio
import random
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from moe_cluster.calls import Description, successors
from moe_cluster.client.pins import Pins
from moe_cluster.client.sameness import require_same_model
from moe_cluster.client.settings import Dialing
from moe_cluster.client.turns import Turns
from moe_cluster.client.upstream import Upstream
from moe_cluster.errors import UnavailableError

_STRAGGLER_SECONDS = 1.0  # for which the other addresses are awaited, once one has answered


class Pool:
    def __init__(self, dialing: Dialing, pins: Pins) -> None:
        self.upstreams = [Upstream(address, dialing) for address in dialing.addresses]
        self.turns = Turns(random.randrange(len(self.upstreams)))
        self.successors: dict[int, int] = {}
        self._pins = pins
        self._checked: list[Description] = []  # those that were last seen to agree
        self._admitted: dict[str, Description] = {}  # by address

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
            whole = self.describe()
            if (picked := self.pick(turn, layer)) is None:
                if failures:
                    raise UnavailableError(f"no address that answers has layer {layer}; {failures[0]}")
                whole.layer(layer)
        assert picked
        now = time.monotonic()
        for one in self.upstreams:  # Those that were down at first are asked again, and nobody waits for them.
            if one.description is None and one.shunned_until <= now:
                one.connect()
        if not picked[0].fresh_until:
            await asyncio.shield(picked[0].connect())
        elif picked[0].fresh_until <= now:
            picked[0].connect()  # The old offer serves meanwhile.
        if not self.is_ready(picked[0]):
            self.describe().layer(layer)
        if layer not in picked[0].layers:
            raise UnavailableError(f"{picked[0].address} no longer has layer {layer}")
        return picked

    def describe(self) -> Description:
        """What the addresses that have answered serve between them. Refuses different models."""
        known = {one.address: one.description for one in self.upstreams if one.description}
        for address in sorted(known, key=lambda address: address not in self._admitted):
            for other, description in self._admitted.items():
                if other != address:
                    require_same_model((other, description), (address, known[address]), address not in self._admitted)
            self._admitted[address] = known[address]
        layers = {info.layer: info for description in reversed(known.values()) for info in description.layers}
        whole = replace(next(iter(known.values())), layers=tuple(layers[number] for number in sorted(layers)))
        self._pins.note(whole)
        self.successors = successors(sorted(layers))
        self._checked = list(known.values())
        return whole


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
