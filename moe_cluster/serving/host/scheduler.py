"""Chooses the kind of the next step. It does no I/O and reads no clock, so it can be tested in simulation.

A small step costs its weights' bytes, however few its rows, and engines at different layers cannot share one. So
engines travel in convoys. Those that have just had a step are expected at the next layer, and the largest convoy that
has arrived goes first. It picks up the smaller ones as it reaches their layers. While a convoy is away computing
attention the next largest runs, so there are as many convoys as it takes to keep the slice busy.

Other requests go in the order of their clients' turns. No turn waits for convoys for more than `PATIENCE` steps.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from moe_cluster.calls import successors
from moe_cluster.serving.host.backlog import NO_TURN, Backlog, Kind, Waiting
from moe_cluster.wire.direct import WHOLE

PATIENCE = 32  # steps

_SMOOTHING = 0.1
_BUSY = 0.5  # A slice that runs steps for more than this share of the time is the bottleneck.
_HOLD = 0.25  # of a short step, for each engine of the convoy. One that is split pays for another step at every layer.
_LONGEST_HOLD = 1.5  # short steps
_HOLD_ROWS = 64  # in a token shard. A larger step gains little by being shared.
_LATE = 1.3


@dataclass(slots=True)
class _Convoy:
    """The engines that are at one layer, or on their way to it."""

    shares: int  # that will be waiting once all have arrived
    left_at: float | None = None  # when the last of them got its answer from the layer before; None until then
    arrived: int = 0  # the number of the step that was next when all had arrived, or were given up


class Scheduler:
    def __init__(self, layers: Sequence[int], full_rows: int, convoys: bool = True) -> None:
        """`full_rows` is a token shard's size in the largest bucket."""
        self.step_seconds = 0.0  # of the shorter steps: about what a step costs whatever its rows
        self.first_layer = layers[0]
        self._following = successors(layers)
        self._full_rows, self._forms_convoys = full_rows, convoys
        self._convoys: dict[Kind, _Convoy] = {}
        self._away_seconds = dict.fromkeys(layers, 0.0)  # how long engines take to reach each layer
        self._incomplete: dict[Kind, float] = {}  # since when a kind has lacked parts of a request that was cut
        self._running: list[_Convoy | None] = []  # for each step in flight, the convoy that it feeds
        self._busy_seconds = self._idle_seconds = 0.0  # both fade
        self._changed_at = 0.0  # when the slice last became busy or finished a step

    def choose(self, backlog: Backlog, number: int, now: float) -> Kind | float:
        """Returns the kind of step `number`, or the time until which to wait for more requests."""
        first, first_turn = None, NO_TURN  # of the kinds that go by their turn
        leader, leader_rank = None, (0, 0)  # of the convoys that have arrived
        early, wait_until = None, now
        for kind, waiting in backlog.items():
            convoy = self._convoys.get(kind)
            if waiting.rows < self._full_rows and number - waiting.turn < PATIENCE:
                due = self._due(kind, waiting, number, now)
                if due > now:
                    if early is None or waiting.shares > backlog[early].shares:
                        early, wait_until = kind, self._hold_until(waiting, convoy, due, now)
                    continue
                if convoy:
                    if (rank := (waiting.shares, kind.layer)) > leader_rank:
                        leader, leader_rank = kind, rank
                    continue
            if first is None or waiting.turn < first_turn:
                first, first_turn = kind, waiting.turn
        if leader and early and not first and wait_until > now and self._outranks(early, leader_rank):
            return wait_until
        if leader:
            since = min(backlog[leader].turn, self._convoys[leader].arrived)
            return first if first and (first_turn <= since or number - first_turn >= PATIENCE) else leader
        if first:
            return first
        assert early
        return wait_until if wait_until > now else early

    def started(self, kind: Kind, backlog: Backlog, now: float) -> None:
        waiting, fed = backlog[kind], None
        self._incomplete.pop(kind, None)
        if not self._running:
            self._idle_seconds += min(now - self._changed_at, 10 * self.step_seconds)
            self._changed_at = now
        if convoy := self._convoys.get(kind):
            convoy.shares -= waiting.shares
            if convoy.shares <= 0 or convoy.arrived:
                del self._convoys[kind]
        if self._forms_convoys and not kind.alone and waiting.rows < self._full_rows:
            following = Kind(self._following[kind.layer], kind.source, kind.dtype)
            there = backlog[following].shares if following in backlog and following != kind else 0
            if (ahead := self._convoys.get(following)) and not ahead.arrived and self._expected(following, ahead) > now:
                there = max(there, ahead.shares)
            fed = self._convoys[following] = _Convoy(there + waiting.shares)
        self._running.append(fed)

    def finished(self, now: float) -> None:
        """The oldest step in flight has ended."""
        if convoy := self._running.pop(0):
            convoy.left_at = now
        seconds, self._changed_at = now - self._changed_at, now
        self._busy_seconds = (1 - _SMOOTHING) * self._busy_seconds + seconds
        self._idle_seconds *= 1 - _SMOOTHING
        usual = self.step_seconds or seconds
        self.step_seconds = usual + _SMOOTHING * (min(seconds, 1.5 * usual) - usual)

    def _outranks(self, kind: Kind, rank: tuple[int, int]) -> bool:
        """Whether the convoy that is arriving will go first once it is whole. Only so does it overtake the others."""
        convoy = self._convoys.get(kind)
        return convoy is not None and (convoy.shares, kind.layer) > rank

    def _due(self, kind: Kind, waiting: Waiting, number: int, now: float) -> float:
        """When the requests that a kind still lacks should have come."""
        if (convoy := self._convoys.get(kind)) and not convoy.arrived:
            if waiting.shares < convoy.shares and (expected := self._expected(kind, convoy)) > now:
                return expected
            convoy.arrived = number
            if convoy.left_at is not None:
                usual, seconds = self._away_seconds[kind.layer], now - convoy.left_at
                seconds = min(seconds, 2 * usual + self.step_seconds)  # An engine may have stalled, or been idle.
                self._away_seconds[kind.layer] = usual + 0.3 * (seconds - usual) if usual else seconds
        if waiting.shares % WHOLE:
            return self._incomplete.setdefault(kind, now) + self.step_seconds
        return now

    def _expected(self, kind: Kind, convoy: _Convoy) -> float:
        return float("inf") if convoy.left_at is None else convoy.left_at + _LATE * self._away_seconds[kind.layer]

    def _hold_until(self, waiting: Waiting, convoy: _Convoy | None, due: float, now: float) -> float:
        if waiting.shares % WHOLE:
            return min(due, now + self.step_seconds)
        busy = self._busy_seconds > _BUSY * (self._busy_seconds + self._idle_seconds)
        longest = min(_HOLD * convoy.shares / WHOLE, _LONGEST_HOLD) * self.step_seconds if convoy else 0
        return due if busy and waiting.rows <= _HOLD_ROWS and due - now <= longest else now
