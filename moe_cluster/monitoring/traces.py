"""Finds the layer's stages in a profiler trace.

A CPU's trace names each operation as XLA does (`fusion.3`). The stage is in the operation's scope, which only the
compiled program knows; the trace holds a copy of that, and this joins the two. The few fields that it needs are read
by number, from XLA's `xplane.proto` and `hlo.proto`, so that a client needs neither JAX nor XProf.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

STAGES = ("route", "dispatch", "experts", "shared_expert", "combine")
OTHER = "other"

_COLLECTIVE = re.compile(r"all-|ragged-all-|reduce-scatter|collective-")
_CONTAINERS = ("while", "call", "conditional")  # their time is that of the operations inside


class Operation(NamedTuple):
    stage: str
    name: str
    collective: bool  # its time includes the wait for other devices
    thread: str
    start: float  # in microseconds
    duration: float


class _Event(NamedTuple):
    run: tuple[int, int]  # the program's number, and the execution's
    name: str
    thread: str
    start: float
    duration: float


class _Message:
    """A protobuf message without its schema."""

    def __init__(self, data: bytes) -> None:
        self.fields: dict[int, list[Any]] = defaultdict(list)
        for field in UnknownFieldSet(Empty.FromString(data)):  # type: ignore[attr-defined]
            self.fields[field.field_number].append(field.data)

    def number(self, field: int) -> int:
        return next(iter(self.fields[field]), 0)

    def text(self, field: int) -> str:
        return next(iter(self.fields[field]), b"").decode(errors="replace")

    def one(self, field: int) -> "_Message":
        return _Message(next(iter(self.fields[field]), b""))

    def each(self, field: int) -> Iterator["_Message"]:
        return map(_Message, self.fields[field])

    def map(self, field: int) -> dict[int, "_Message"]:
        return {entry.number(1): entry.one(2) for entry in self.each(field)}


def operations(xspace: bytes) -> list[Operation]:
    """Those that ran in an `.xplane.pb`."""
    planes = list(_Message(xspace).each(1))
    programs = {
        kind.text(2): _instructions(kind)
        for plane in planes
        if plane.text(2) == "/host:metadata"
        for kind in plane.map(4).values()
    }
    runs = defaultdict(list)
    for event in (event for plane in planes for event in _events(plane)):
        runs[event.run].append(event)

    @functools.cache
    def program_of(number: int, ran: frozenset[str]) -> dict[str, tuple[str, str]]:
        """By its operations first: one from the compile cache runs under one number and is listed under another."""
        fits = {name: (len(programs[name].keys() & ran), name.endswith(f"({number})")) for name in programs}
        return programs[max(fits, key=lambda name: (*fits[name], -len(programs[name])))] if programs else {}

    found = []
    for (number, _), events in runs.items():
        program = program_of(number, frozenset(event.name for event in events))
        for _, name, thread, start, duration in events:
            opcode, scope = program.get(name, ("", ""))
            if opcode and opcode not in _CONTAINERS:
                stage = next((part for part in scope.split("/") if part in STAGES), OTHER)
                found.append(Operation(stage, name, bool(_COLLECTIVE.match(opcode)), thread, start, duration))
    return found


def timeline(hosts: dict[str, list[Operation]]) -> list[dict[str, object]]:
    """In the Trace Event format. Each host's clock starts at its own first operation."""
    events: list[dict[str, object]] = []
    for pid, (name, ran) in enumerate(hosts.items(), 1):
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}})
        threads: dict[str, int] = {}
        first = min((op.start for op in ran), default=0)
        for op in ran:
            place = {"pid": pid, "tid": threads.setdefault(op.thread, len(threads) + 1), "ts": op.start - first}
            events.append({"ph": "X", "name": op.stage, "dur": op.duration, "args": {"operation": op.name}} | place)
    return events


def _events(plane: _Message) -> Iterator[_Event]:
    """A CPU's and a GPU's events say which operation and program they are. A TPU's leave that to their kind."""
    kinds, names = plane.map(4), {number: stat.text(2) for number, stat in plane.map(5).items()}

    def stats(owner: _Message, field: int) -> dict[str, _Message]:
        return {names.get(stat.number(1), ""): stat for stat in owner.each(field)}

    usual = {number: stats(kind, 5) for number, kind in kinds.items()}
    for line in plane.each(3):
        thread = f"{plane.text(2)} {line.text(2)} {line.number(1)}"
        for event in line.each(4):
            kind, known = kinds[event.number(1)], usual[event.number(1)] | stats(event, 4)
            if program := known.get("program_id"):
                op = known.get("hlo_op")
                name = (op.text(5) or names.get(op.number(7), "")) if op else kind.text(4) or kind.text(2)
                start = line.number(3) / 1e3 + event.number(2) / 1e6
                run = _integer(program), _integer(known["run_id"]) if "run_id" in known else 0
                yield _Event(run, name, thread, start, event.number(3) / 1e6)


def _integer(stat: _Message) -> int:
    return stat.number(3) or stat.number(4)


def _instructions(program: _Message) -> dict[str, tuple[str, str]]:
    """The opcode and the scope of each, by name."""
    return {
        instruction.text(1): (instruction.text(2), instruction.one(7).text(2))
        for stat in program.each(5)
        for computation in stat.one(6).one(1).each(3)
        for instruction in computation.each(2)
    }
