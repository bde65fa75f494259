"""Tells which of a client's calls make one pass through the model, so that no pass meets two versions of it.

A pass is a caller's calls for rising layers, with as many for each layer as it made for the first in quick succession.
A caller is a thread or an asyncio task, and has several passes at once if it submits a call before it has taken the
last answer. A pass may also move between callers, as in a pool of threads.
"""

import itertools
import math
import secrets
import time
import weakref
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moe_cluster.errors import WeightsChangedError
from moe_cluster.wire import moe_pb2 as pb

GAP_SECONDS = 1.0  # A commit waits for a pass whose calls are less than this apart.
LONGEST_WAIT_SECONDS = 120.0  # for all passes to end

_QUICK_SECONDS = GAP_SECONDS / 2  # A commit is sure to be still waiting for a call that follows within this time.
_NOWHERE = 1 << 31  # the layer of a pass that has failed, which no call can continue
_MOST_CALLS = 128  # that are remembered, of one caller and of all together


class Mark(NamedTuple):
    """What a request says of its pass."""

    id: int = 0
    continues: bool = False
    ends: bool = False


@dataclass(eq=False, slots=True)
class PassCall:
    layer: int
    id: int
    versions: dict[str, int]  # by address. All calls of a pass share this.
    earlier: "PassCall | None"  # the call before it, until this one has been answered
    began_at: float  # its pass, if this is still that pass's first layer
    width: int = 1  # the pass's calls for each layer
    repeat: int = 1  # which of those this one is
    answered_at: float = math.inf
    taken: bool = False  # Its caller has the answer.
    followed: bool = False  # Another call has continued its pass.

    def require_one_version(self, address: str, version: int, agreed: Mapping[str, int]) -> None:
        """Of its reply. `agreed` holds the versions of other addresses that belong with this one."""
        began_with = self.versions.setdefault(address, version)
        if began_with != version:
            self.earlier = None
            raise WeightsChangedError(
                f"the model's digest changed from {began_with:08x} to {version:08x} in the middle of a pass, before "
                f"layer {self.layer}; begin again from the first layer. An update waits only for passes whose calls "
                f"are less than {GAP_SECONDS:g} s apart"
            )
        for other, its_version in agreed.items():
            self.versions.setdefault(other, its_version)


class Passes:
    """Threads share it without a lock, which an interrupt could leave held."""

    def __init__(self, layers: Sequence[int] = ()) -> None:
        self._by_caller: weakref.WeakKeyDictionary[object, list[PassCall]] = weakref.WeakKeyDictionary()
        self._recent: deque[PassCall] = deque(maxlen=_MOST_CALLS)
        self._ids = itertools.count(secrets.randbits(32))
        self.set_layers(layers)

    def set_layers(self, layers: Sequence[int]) -> None:
        self._previous = dict(zip(layers, [None, *layers], strict=False))
        self._last_layer = layers[-1] if layers else None

    def enter(self, layer: int, caller: object | None) -> PassCall:
        """`leave` must follow. A `caller` of None is one that makes no other call."""
        own = None if caller is None else self._by_caller.get(caller)
        now = time.monotonic()
        repeated = self._repeated(layer, own or (), now)
        earlier = repeated or self._earlier(layer, own or (), now)
        is_own = own is not None and earlier in own
        # A caller that has made calls before may not be continuing another's pass, so that pass is not ended by it.
        id = earlier.id if earlier and (is_own or own is None) else next(self._ids) % 0xFFFFFFFF + 1
        call = PassCall(layer, id, earlier.versions if earlier else {}, earlier, now)
        if earlier:
            earlier.followed = True
            call.began_at = earlier.began_at if repeated else -math.inf
            call.repeat = earlier.repeat + 1 if repeated else 1
            call.width = max(earlier.width, call.repeat)
        if caller is not None:
            kept = [one for one in own or () if one is not earlier and (is_own or not one.taken)]
            self._by_caller[caller] = [*kept[-_MOST_CALLS:], call]
        self._recent.append(call)
        return call

    def leave(self, call: PassCall, answered: bool, taken: bool = True) -> None:
        """A call that has failed leaves its pass where it was, so that it can be made again."""
        if not answered:
            call.layer = call.earlier.layer if call.earlier else _NOWHERE
        call.earlier = None
        call.answered_at = time.monotonic()
        call.taken |= taken

    def mark(self, call: PassCall) -> Mark:
        return Mark(call.id, call.earlier is not None, self._ends(call))

    def forget(self) -> None:
        self._by_caller.clear()
        self._recent.clear()

    def any_under_way(self, but: object) -> bool:
        """Of the passes of all callers but the one that is waiting for them, whose own count as slow."""
        for call in self._by_caller.get(but, ()):
            call.answered_at = -math.inf
        since = time.monotonic() - GAP_SECONDS
        return any(
            call.answered_at == math.inf
            or (call.answered_at > since and call.layer != _NOWHERE and not self._ends(call))
            for call in list(self._recent)
            if not call.followed
        )

    def _ends(self, call: PassCall) -> bool:
        return call.layer == self._last_layer and call.repeat == call.width

    def _repeated(self, layer: int, own: Sequence[PassCall], now: float) -> PassCall | None:
        """The caller's last call, if this one is for the next chunk of the same pass and layer."""
        last = own[0] if len(own) == 1 else None
        if not (last and last.taken and last.layer == layer and now - last.answered_at < _QUICK_SECONDS):
            return None
        may_widen = now - last.began_at < _QUICK_SECONDS and layer != self._last_layer
        return last if last.repeat < last.width or may_widen else None

    def _earlier(self, layer: int, own: Sequence[PassCall], now: float) -> PassCall | None:
        """The call that this one follows: the nearest below it; then one that none has followed; then the caller's."""
        previous = self._previous.get(layer, layer - 1)
        if previous is None:
            return None
        below = [call for call in reversed(own) if call.layer < layer]
        best = max(below, key=lambda call: (call.layer, call.taken), default=None)
        if best and best.layer == previous and not best.followed:
            return best
        # Another caller's slow pass may have been given up. That is assumed once the client has gone on to new weights.
        answered = [call for call in reversed(list(self._recent)) if call.taken and call.versions]
        latest = max(answered, key=lambda call: call.answered_at, default=None)
        others = [
            call
            for call in answered
            if call.layer < layer and not call.followed
            if now - call.answered_at < _QUICK_SECONDS or (latest and call.versions == latest.versions)
        ]
        return max([best, *others] if best else others, key=lambda call: (call.layer, not call.followed), default=None)


def any_under_way(seen: Iterable[pb.Passes]) -> bool:
    """By what all hosts have said. A pass's calls go to different hosts, and so may its end."""
    whole = merged(seen)
    return whole.busy or bool(whole.open)


def merged(seen: Iterable[pb.Passes]) -> pb.Passes:
    reports = list(seen)
    ended = {id for report in reports for id in report.ended}
    still_open = {id for report in reports for id in report.open} - ended
    return pb.Passes(busy=any(report.busy for report in reports), open=still_open, ended=ended)
